"""Writes a model as safetensors shards. The `safetensors` package needs all of a shard in memory."""

import contextlib
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent import futures
from pathlib import Path
from typing import Any

import torch

from tunecast.model.weights import DTYPES, raw_bytes

SHARD_BYTES = 5_000_000_000
OVERLAP_BYTES = 150_000_000
"""Tensors up to this size are made two at a time, so that one computes while the other reads or writes."""

Tensors = Mapping[str, tuple[Sequence[int], torch.dtype]]


def write_model(folder: Path, tensors: Tensors, make: Callable[[str], Iterable[torch.Tensor]]) -> None:
    """`make` is called in this thread just before a tensor is written. The pieces that it gives are read in another."""
    sizes = {name: math.prod(shape) * dtype.itemsize for name, (shape, dtype) in tensors.items()}
    places = dict(_lay_out(folder, tensors, sizes))
    with _half_of_the_threads(), futures.ThreadPoolExecutor(2) as lanes:
        running: dict[futures.Future[None], int] = {}
        for name, size in sizes.items():
            while len(running) > 1 or (running and max(size, *running.values()) > OVERLAP_BYTES):
                for done in futures.wait(running, return_when=futures.FIRST_COMPLETED).done:
                    done.result()
                    del running[done]
            running[lanes.submit(_write, *places[name], make(name))] = size
        for each in running:
            each.result()
    homes = {name: path.name for name, (path, _) in places.items()}
    index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": homes}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


def _lay_out(folder: Path, tensors: Tensors, sizes: dict[str, int]) -> Iterator[tuple[str, tuple[Path, int]]]:
    """Writes each shard's header, and yields each tensor's file and offset."""
    shards: list[list[str]] = [[]]
    for name in tensors:
        if shards[-1] and sum(sizes[each] for each in shards[-1]) + sizes[name] > SHARD_BYTES:
            shards.append([])
        shards[-1].append(name)
    codes = {dtype: code for code, dtype in DTYPES.items()}
    for number, names in enumerate(shards, 1):
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        offset = 0
        for name in names:
            shape, dtype = tensors[name]
            header[name] = {"dtype": codes[dtype], "shape": list(shape), "data_offsets": [offset, offset + sizes[name]]}
            offset += sizes[name]
        encoded = json.dumps(header).encode()
        encoded += b" " * (-len(encoded) % 8)
        path = folder / f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        start = path.write_bytes(len(encoded).to_bytes(8, "little") + encoded)
        yield from ((name, (path, start + header[name]["data_offsets"][0])) for name in names)


def _write(path: Path, offset: int, pieces: Iterable[torch.Tensor]) -> None:
    with path.open("r+b") as file:
        file.seek(offset)
        file.writelines(map(raw_bytes, pieces))


@contextlib.contextmanager
def _half_of_the_threads() -> Iterator[None]:
    """OpenMP's threads spin while they wait, so more of them than cores is slower than one."""
    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, threads // 2))
    try:
        yield
    finally:
        torch.set_num_threads(threads)
