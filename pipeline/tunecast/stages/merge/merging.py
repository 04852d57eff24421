"""Merges an adapter into its base tensor by tensor: in float32, stored in 16 bits."""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from tunecast import progress
from tunecast.errors import InputError, StageError
from tunecast.model.base import Base, Layout, canonical
from tunecast.model.nf4 import as_training_saw, rounded_modules
from tunecast.model.weights import DTYPES, Checkpoint, raw_bytes, with_rows
from tunecast.stages.merge.adapter import Adapter

SHARD_BYTES = 5_000_000_000
OVERLAP_BYTES = 150_000_000
"""A tensor up to this size is made while the one before it is still being written."""
_NOT_WEIGHTS = re.compile(r"\.attn\.(masked_)?bias$|\.rotary_emb\.inv_freq$")


class Overflow(StageError):
    """A value does not fit in the 16-bit type."""


def merge(base: Base, adapter_folder: Path | None, layout: Layout, rows: int, dtype: torch.dtype, out: Path) -> bool:
    """Write the merged weights into `out`. Returns whether the head is still tied to the embedding."""
    checkpoint = Checkpoint.of_model(base.weights.path)
    adapter = Adapter(adapter_folder, layout) if adapter_folder else None
    sources = {name: name for name in checkpoint.names if not _NOT_WEIGHTS.search(name)}
    tied = layout.tied and not (adapter and adapter.unties_head())
    if layout.tied:
        sources.pop(checkpoint.by_canonical.get(f"{layout.head}.weight", ""), None)
        if not tied:
            sources[f"{layout.head}.weight"] = checkpoint.by_canonical[f"{layout.embedding}.weight"]
        elif adapter:
            adapter.keep_tied()
    rounded = rounded_modules(base, layout)

    def by_token(name: str) -> bool:
        return canonical(name).rpartition(".")[0] in (layout.embedding, layout.head)

    shapes = {name: checkpoint.shape(source) for name, source in sources.items()}
    shapes |= {name: (rows, *shape[1:]) for name, shape in shapes.items() if by_token(name)}
    written = iter(range(1, len(shapes) + 1))

    def make(name: str) -> torch.Tensor:
        weight = checkpoint.read(sources[name])
        module, _, kind = canonical(name).rpartition(".")
        if by_token(name):
            weight = with_rows(weight, rows)
        if module in rounded and kind == "weight":
            weight = as_training_saw(weight, module, layout, base)
        if adapter and (adapter.changes(canonical(name)) or (module == layout.head and layout.tied)):
            weight = adapter.apply(canonical(name), weight.float())
        stored = weight.to(dtype)
        if stored.numel() and not all(bound.isfinite() for bound in stored.aminmax()):
            if weight.isfinite().all():
                raise Overflow(f"{name} has values beyond the range of fp16. Set merge.dtype=bf16.")
            raise StageError(f"{name} holds NaN or infinity, in the base weights or in the adapter.")
        progress.update("merging", next(written), len(shapes), "tensor")
        return stored

    write_model(out, shapes, dtype, make)
    if adapter and (lost := adapter.unplaced()):
        raise InputError(
            f"{len(lost)} of the adapter's tensors belong to no weight of the base model, such as {lost[0]}. "
            "It was trained on another base model."
        )
    return tied


def write_model(
    folder: Path, shapes: Mapping[str, Sequence[int]], dtype: torch.dtype, make: Callable[[str], torch.Tensor]
) -> None:
    """Write safetensors shards with their index, asking `make` for each tensor just before it is written.

    The `safetensors` package needs all of a shard in memory.
    """
    sizes = {name: math.prod(shape) * dtype.itemsize for name, shape in shapes.items()}
    shards: list[list[str]] = [[]]
    for name in shapes:
        if shards[-1] and sum(sizes[each] for each in shards[-1]) + sizes[name] > SHARD_BYTES:
            shards.append([])
        shards[-1].append(name)
    code = next(code for code, known in DTYPES.items() if known == dtype)
    homes = {}
    for number, names in enumerate(shards, 1):
        file_name = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        offset = 0
        for name in names:
            header[name] = {
                "dtype": code,
                "shape": list(shapes[name]),
                "data_offsets": [offset, offset + sizes[name]],
            }
            offset += sizes[name]
            homes[name] = file_name
        encoded = json.dumps(header).encode()
        encoded += b" " * (-len(encoded) % 8)
        with (folder / file_name).open("wb") as file, ThreadPoolExecutor(1) as writer:
            writing = writer.submit(file.write, len(encoded).to_bytes(8, "little") + encoded)
            for name in names:
                if sizes[name] > OVERLAP_BYTES:
                    writing.result()
                made = raw_bytes(make(name))
                writing.result()
                writing = writer.submit(file.write, made)
                del made
            writing.result()
    index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": homes}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")
