"""Starts llama.cpp's converter, unedited, with the vocabulary step taken over. It runs on the converter's libraries.

Usage: converter_entry.py LLAMA_CPP_FOLDER (FIELDS.json | rehearse) [converter arguments] [--spend]
"""

import contextlib
import importlib
import json
import logging
import mmap
import sys
import traceback
import weakref
from pathlib import Path
from typing import Any


def rehearse(model: Any) -> None:
    """Let the converter make its suggestions. Where it has none, Tunecast finds the answer by ids."""
    name_by_hash, set_vocab = model.get_vocab_base_pre, model.set_vocab

    def name_or_blank(tokenizer: Any) -> str:
        try:
            return str(name_by_hash(tokenizer))
        except NotImplementedError:
            return ""

    def suggest() -> None:
        try:
            set_vocab()
        except Exception:  # noqa: BLE001 (each architecture expects one family's files, and fails in its own way)
            logging.exception("The converter has no suggestion for this tokenizer")

    model.get_vocab_base_pre, model.set_vocab = name_or_blank, suggest


def supply(model: Any, fields: Path) -> None:
    kinds = importlib.import_module("gguf").GGUFValueType

    def set_vocab() -> None:
        for key, kind, value, item_kind in json.loads(fields.read_bytes()):
            key = key.replace("{arch}", model.gguf_writer.arch)
            model.gguf_writer.add_key_value(key, value, kinds(kind), None if item_kind is None else kinds(item_kind))

    model.set_vocab = set_vocab


def spend(model: Any) -> None:
    """Frees each tensor's part of its file once nothing can read it: no tensor still to be written, and no mapping."""
    gguf = importlib.import_module("gguf")
    map_bytes, write = gguf.utility.LocalTensor.mmap_bytes, gguf.GGUFWriter.write_tensors_to_file
    writing = False

    def map_and_free(tensor: Any) -> Any:
        array = map_bytes(tensor)
        weakref.finalize(array.base, id, tensor)  # keeps the tensor alive for as long as its mapping
        if writing:
            weakref.finalize(tensor, _punch, tensor.data_range).atexit = False
        return array

    def write_and_free(writer: Any, **options: Any) -> None:
        nonlocal writing
        writing = True
        model.model_tensors.clear()
        write(writer, **options)

    gguf.utility.LocalTensor.mmap_bytes, gguf.GGUFWriter.write_tensors_to_file = map_and_free, write_and_free


def _punch(part: Any) -> None:
    """Where the system cannot make a hole in a file, the room comes back at the end."""
    start = part.offset + -part.offset % mmap.PAGESIZE
    length = (part.offset + part.size - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if length > 0 and hasattr(mmap, "MADV_REMOVE"):
        with contextlib.suppress(OSError), Path(part.filename).open("r+b") as file:
            mmap.mmap(file.fileno(), length, offset=start).madvise(mmap.MADV_REMOVE)


def explained(error: Exception, folder: str) -> str:
    """Many of the converter's errors say nothing by themselves, so the line that raised one is shown with it."""
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((each for each in reversed(frames) if each.filename.startswith(folder)), frames[-1])
    said = " ".join(str(error).split())[:200] or "the model's config or weights are not as it expects"
    return f"{type(error).__name__}: {said}, at `{(frame.line or '')[:120]}` in {Path(frame.filename).name}"


def main() -> None:
    folder, mode = sys.argv.pop(1), sys.argv.pop(1)
    spends = sys.argv[-1] == "--spend" and sys.argv.pop()
    sys.path.insert(0, folder)
    converter = importlib.import_module("convert_hf_to_gguf")
    construct = converter.ModelBase.__init__

    def construct_and_take_over(model: Any, *arguments: Any, **options: Any) -> None:
        # A draft head was not tuned with its model, and a folder that transformers saved declares one that it lacks.
        type(model).no_mtp = getattr(model, "supports_mtp_export", False)
        construct(model, *arguments, **options)
        if hasattr(model, "_SHARED_INPUT_MERGES"):
            # Only the newest runtimes read Qwen3.5's projections joined, and all read them apart.
            model._SHARED_INPUT_MERGES = ()
        if spends:
            spend(model)
        if mode == "rehearse":
            rehearse(model)
        else:
            supply(model, Path(mode))

    converter.ModelBase.__init__ = construct_and_take_over
    try:
        converter.main()
    except Exception as error:  # noqa: BLE001 (it is explained, and the process fails)
        traceback.print_exc()
        sys.exit(explained(error, folder))


if __name__ == "__main__":
    main()
