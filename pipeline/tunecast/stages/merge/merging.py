"""Merges an adapter into its base tensor by tensor: in float32, stored in 16 bits."""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from tunecast import progress
from tunecast.errors import InputError, StageError
from tunecast.model.base import Base, Layout, text_config
from tunecast.model.families import token_tables
from tunecast.model.nf4 import as_training_saw, rounded_modules
from tunecast.model.weights import DTYPES, Checkpoint, mean_row, raw_bytes, with_rows
from tunecast.sources.models import read_settings
from tunecast.stages.merge.adapter import Adapter

SHARD_BYTES = 5_000_000_000
OVERLAP_BYTES = 150_000_000
"""A tensor up to this size is made while the one before it is still being written."""
_NOT_WEIGHTS = re.compile(r"\.attn\.(masked_)?bias$|\.rotary_emb\.inv_freq$")
_CLIPS_AT = re.compile(r"\.(input|output)_(min|max)$")
"""Bounds in Gemma 4's towers, which are infinite where nothing is clipped."""


class Overflow(StageError):
    """A value does not fit in the 16-bit type."""


class Merging:
    """Which tensors the merged model has, and what each is made from. It needs only the base's names."""

    def __init__(self, names: Iterable[str], adapter: Adapter | None, layout: Layout, config: dict[str, Any]) -> None:
        self.adapter, self.layout = adapter, layout
        self.sources = {name: name for name in names if not _NOT_WEIGHTS.search(name)}
        self.tied = layout.tied and not (adapter and adapter.unties_head())
        self._tables = {layout.embedding, layout.head, *token_tables(text_config(config))}
        if layout.tied:
            stored = {layout.name_of(name): name for name in self.sources}
            head, embedding = (stored.get(f"{module}.weight") for module in (layout.head, layout.embedding))
            if not (source := embedding or head):
                raise InputError(f"The model's config declares {layout.embedding}, but its weights lack it.")
            self.sources.pop(head if embedding and head else "", None)
            if not self.tied:
                self.sources[f"{layout.head}.weight"] = source
            elif adapter:
                adapter.keep_tied()

    def by_token(self, name: str) -> bool:
        return self.layout.name_of(name).rpartition(".")[0] in self._tables

    def adapted(self, name: str) -> bool:
        own = self.layout.name_of(name)
        return bool(
            self.adapter and (self.adapter.changes(own) or (own == f"{self.layout.head}.weight" and self.layout.tied))
        )


def merge(base: Base, adapter_folder: Path | None, layout: Layout, rows: int, dtype: torch.dtype, out: Path) -> bool:
    """Write the merged weights into `out`. Returns whether the head is still tied to the embedding."""
    checkpoint = Checkpoint.of_model(base.weights.path)
    adapter = Adapter(adapter_folder, layout) if adapter_folder else None
    plan = Merging(checkpoint.names, adapter, layout, read_settings(base.weights.path / "config.json"))
    rounded = rounded_modules(base, layout)
    shapes = {name: checkpoint.shape(source) for name, source in plan.sources.items()}
    shapes |= {name: (rows, *shape[1:]) for name, shape in shapes.items() if plan.by_token(name)}
    tensors = {name: (shape, dtype) for name, shape in shapes.items()}
    # GGUF has this type, so experts that the adapter leaves alone stay a quarter of the size.
    if checkpoint.storage == "mxfp4" and not any(map(plan.adapted, checkpoint.parts)):
        for name, parts in checkpoint.parts.items():
            del tensors[name]
            tensors |= {part: (checkpoint.shape(part), torch.uint8) for part in parts}
    written = iter(range(1, len(tensors) + 1))

    def values(name: str) -> Iterator[torch.Tensor]:
        source, (module, _, kind) = plan.sources[name], layout.name_of(name).rpartition(".")
        rounds = module in rounded and kind == "weight"
        if not (rounds or plan.adapted(name)):
            yield from _with_rows(checkpoint, source, rows) if plan.by_token(name) else checkpoint.pieces(source)
            return
        weight = with_rows(checkpoint.read(source), rows) if plan.by_token(name) else checkpoint.read(source)
        weight = as_training_saw(weight, module, layout, base) if rounds else weight
        weight = adapter.apply(layout.name_of(name), weight.float()) if adapter and plan.adapted(name) else weight
        yield weight

    def make(name: str) -> Iterator[torch.Tensor]:
        progress.update("merging", next(written), len(tensors), "tensor")
        if name not in plan.sources:
            return iter([checkpoint.raw(name)])
        return (_stored(name, piece, dtype) for piece in values(name))

    write_model(out, tensors, make)
    if adapter:
        adapter.refuse_unplaced()
    return plan.tied


def _with_rows(checkpoint: Checkpoint, name: str, rows: int) -> Iterator[torch.Tensor]:
    for piece in checkpoint.pieces(name):
        yield piece[: max(0, rows)]
        rows -= len(piece)
    if rows > 0:
        yield mean_row(checkpoint.pieces(name)).expand(rows, *checkpoint.shape(name)[1:])


def _stored(name: str, weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    stored = weight.to(dtype)
    if stored.numel() and not all(bound.isfinite() for bound in stored.aminmax()):
        if weight.isfinite().all():
            raise Overflow(f"{name} has values beyond the range of fp16. Set merge.dtype=bf16.")
        if not _CLIPS_AT.search(name) or weight.isnan().any():
            raise StageError(f"{name} holds NaN or infinity, in the base weights or in the adapter.")
    return stored


def write_model(
    folder: Path,
    tensors: Mapping[str, tuple[Sequence[int], torch.dtype]],
    make: Callable[[str], Iterable[torch.Tensor]],
) -> None:
    """Write safetensors shards with their index, asking `make` for each tensor's pieces just before they are written.

    The `safetensors` package needs all of a shard in memory.
    """
    sizes = {name: math.prod(shape) * dtype.itemsize for name, (shape, dtype) in tensors.items()}
    shards: list[list[str]] = [[]]
    for name in tensors:
        if shards[-1] and sum(sizes[each] for each in shards[-1]) + sizes[name] > SHARD_BYTES:
            shards.append([])
        shards[-1].append(name)
    codes = {dtype: code for code, dtype in DTYPES.items()}
    homes = {}
    for number, names in enumerate(shards, 1):
        file_name = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        offset = 0
        for name in names:
            header[name] = {
                "dtype": codes[tensors[name][1]],
                "shape": list(tensors[name][0]),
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
                for made in map(raw_bytes, make(name)):
                    writing.result()
                    writing = writer.submit(file.write, made)
                    del made
            writing.result()
    index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": homes}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")
