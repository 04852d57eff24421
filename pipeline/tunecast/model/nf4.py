"""Rounds weights to their NF4 values, bit for bit as bitsandbytes does, and many times faster on a CPU."""

import functools
import math
from typing import Any

import torch

from tunecast.model.base import Base, Layout, stored_in_4bit

BLOCK = 64
_BLOCKS_PER_PASS = 4096
_CELL_BITS = 14
# The sixteen levels of the NF4 data type (Dettmers et al., "QLoRA", appendix E).
LEVELS = torch.tensor([
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
    -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634,
    0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
], device="cpu")  # fmt: skip
_BORDERS = (LEVELS[:-1] + LEVELS[1:]) / 2


def _nearest(scaled: torch.Tensor) -> torch.Tensor:
    return LEVELS[torch.bucketize(scaled, _BORDERS)]


@functools.cache
def _table() -> torch.Tensor:
    """The level for each narrow cell of [-1, 1], or NaN for the few cells at the border between two levels."""
    cells = torch.arange(2 ** (_CELL_BITS + 1) + 2, dtype=torch.float64)
    low, high = (_nearest(((cells + shift) / 2**_CELL_BITS - 1).float()) for shift in (-0.1, 1.1))
    return torch.where(low == high, low, torch.nan)


def round_weights(weight: torch.Tensor, double_quant: bool = False) -> torch.Tensor:
    """The float32 values that a bitsandbytes NF4 layer made from `weight` computes with."""
    flat = weight.reshape(-1)
    if flat.numel() % BLOCK:
        flat = torch.nn.functional.pad(flat, (0, -flat.numel() % BLOCK))
    blocks = flat.view(-1, BLOCK)
    out = torch.empty(blocks.shape, dtype=torch.float32)
    largest = torch.empty(len(blocks), 1)
    for start in range(0, len(blocks), _BLOCKS_PER_PASS):
        part = slice(start, start + _BLOCKS_PER_PASS)
        values = blocks[part].float()
        torch.amax(values.abs(), 1, keepdim=True, out=largest[part])
        scaled = (values * (1.0 / largest[part].clamp(min=1e-38))).view(-1)
        levels = out[part].view(-1)
        torch.index_select(_table(), 0, (scaled + 1).mul_(2**_CELL_BITS).int().clamp_(0, len(_table()) - 1), out=levels)
        # A sum is NaN if any term is, which finds the blocks with a border cell in one quick pass.
        unsure = out[part].sum(1).isnan().nonzero().view(-1)
        out[part][unsure] = _nearest(scaled.view(-1, BLOCK)[unsure])
        if not double_quant:
            out[part] *= largest[part]
    if double_quant:
        out *= _round_scales(largest.view(-1)).view(-1, 1)
    return out.view(-1)[: weight.numel()].view(weight.shape)


def _round_scales(largest: torch.Tensor) -> torch.Tensor:
    from bitsandbytes import functional

    mean = largest.mean()
    return _scaled(*functional.quantize_blockwise(largest - mean, blocksize=256)) + mean


def expand(packed: torch.Tensor, state: Any) -> torch.Tensor:
    """The float32 values of a bitsandbytes 4-bit tensor. Its own CPU kernel is compiled anew for each shape."""
    scales = _scaled(state.absmax, state.state2) + state.offset if state.nested else state.absmax
    codes = packed.view(torch.uint8).reshape(-1)
    codes = torch.nn.functional.pad(codes, (0, -len(codes) % (state.blocksize // 2)))
    blocks = unpack(codes, scales.float().view(-1, 1), state.code.float())
    return blocks.view(-1)[: math.prod(state.shape)].view(state.shape)


def _scaled(codes: torch.Tensor, state: Any) -> torch.Tensor:
    """The values of 8-bit codes, in which double quantization keeps the scales."""
    scales = state.absmax.float().repeat_interleave(state.blocksize)
    return state.code.float().index_select(0, codes.int()).mul_(scales[: len(codes)])


def pack(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Two codes in each byte and a scale for each block, if they give back exactly these float32 values."""
    if weight.numel() % BLOCK:
        return None
    blocks = weight.reshape(-1, BLOCK)
    scales = blocks.abs().amax(1, keepdim=True)
    codes = torch.bucketize(blocks / scales.clamp(min=1e-38), _BORDERS, out_int32=True).to(torch.uint8)
    codes = codes[:, ::2] << 4 | codes[:, 1::2]
    return (codes, scales) if torch.equal(unpack(codes, scales), blocks) else None


def unpack(codes: torch.Tensor, scales: torch.Tensor, levels: torch.Tensor = LEVELS) -> torch.Tensor:
    pairs = torch.cartesian_prod(levels, levels).to(codes.device)
    return pairs.index_select(0, codes.view(-1).int()).view(len(scales), -1).mul_(scales)


def as_training_saw(weight: torch.Tensor, module: str, layout: Layout, base: Base) -> torch.Tensor:
    """A layer's weight in float32, after the NF4 rounding that bitsandbytes gives it."""
    if module in layout.transposed:
        return round_weights(weight.T, base.double_quant).T.contiguous()
    return round_weights(weight, base.double_quant)


def rounded_modules(base: Base, layout: Layout) -> set[str]:
    """A checkpoint that is stored in 4 bits is already as training saw it, layers kept in 16 bits included."""
    return set(layout.rounded) if base.form == "nf4" and not stored_in_4bit(base.weights.path) else set()
