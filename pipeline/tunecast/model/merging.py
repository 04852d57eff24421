"""Merges an adapter into its base tensor by tensor: in float32, stored in 16 bits."""

import re
from pathlib import Path

import torch

from tunecast import progress
from tunecast.errors import InputError, StageError
from tunecast.model import nf4
from tunecast.model.adapter import Adapter
from tunecast.model.base import Base, Layout, canonical, stored_in_4bit
from tunecast.model.weights import Checkpoint, with_rows, write_model

_NOT_WEIGHTS = re.compile(r"\.attn\.(masked_)?bias$|\.rotary_emb\.inv_freq$")


class Overflow(StageError):
    """A value does not fit in the 16-bit type."""


def as_training_saw(weight: torch.Tensor, module: str, layout: Layout, base: Base) -> torch.Tensor:
    """A layer's weight in float32, after the NF4 rounding that bitsandbytes gives it."""
    if module in layout.transposed:
        return nf4.round_weights(weight.T, base.double_quant).T.contiguous()
    return nf4.round_weights(weight, base.double_quant)


def rounded_modules(base: Base, layout: Layout) -> set[str]:
    """A checkpoint that is stored in 4 bits is already as training saw it, layers kept in 16 bits included."""
    return set(layout.rounded) if base.form == "nf4" and not stored_in_4bit(base.weights.path) else set()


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
