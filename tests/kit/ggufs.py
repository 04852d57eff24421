"""Plants faults in GGUF files."""

import dataclasses

import numpy

from tunecast.llamacpp import header as headers


def rewritten(source, target, changes):
    headers.write(headers.read(source).changed(changes), target)
    return target


def with_tensor(source, target, name, change):
    """A copy in which `change` has had its way with one F16 tensor's values."""
    headers.write(headers.read(source), target)
    tensor = next(each for each in headers.read(target).tensors if each.name == name)
    values = numpy.memmap(target, "float16", "r+", tensor.start, (tensor.count,))
    values[:] = change(numpy.array(values))
    values.flush()
    return target


def tensor_bytes(path):
    def content(tensor):
        return numpy.fromfile(tensor.file, "uint8", tensor.size, offset=tensor.start).tobytes()

    return {dataclasses.replace(each, file=None, start=0): content(each) for each in headers.read(path).tensors}
