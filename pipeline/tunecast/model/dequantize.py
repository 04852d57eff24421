"""The low-bit forms that checkpoints are published in, each expanded to the values that it stands for."""

import math
from collections.abc import Sequence

import torch

_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], device="cpu")


def _scale(stored: torch.Tensor) -> torch.Tensor:
    """A byte stands for a power of two."""
    return torch.exp2(stored.float() - 127) if stored.dtype == torch.uint8 else stored.float()


def from_fp8(codes: torch.Tensor, scales: torch.Tensor, block: Sequence[int] | None) -> torch.Tensor:
    """One scale serves the whole tensor, a row, or a block. The last block of each side may be cut."""
    scales = _scale(scales)
    scales = scales.view(*scales.shape, *[1] * (codes.ndim - scales.ndim))
    for axis in range(-codes.ndim, 0):
        if 1 < scales.shape[axis] < codes.shape[axis]:
            width = block[axis] if block and axis >= -len(block) else math.ceil(codes.shape[axis] / scales.shape[axis])
            scales = scales.repeat_interleave(width, axis).narrow(axis, 0, codes.shape[axis])
    return codes.float().mul_(scales).bfloat16()


def from_mxfp4(blocks: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """gpt-oss's experts, stored as (expert, out, block, pair) and used as (expert, in, out)."""
    experts, outputs, count, pairs = blocks.shape
    values = torch.empty(experts, count * pairs * 2, outputs, dtype=torch.bfloat16)
    for at, (codes, scale) in enumerate(zip(blocks, scales, strict=True)):
        levels = _FP4[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).int()]
        values[at] = levels.mul_(_scale(scale)[..., None]).flatten(1).T
    return values


def from_mlx(words: torch.Tensor, scales: torch.Tensor, biases: torch.Tensor, group: int) -> torch.Tensor:
    """MLX packs each row's codes end to end, lowest bit first, with a scale and an offset for each group."""
    stream, count = words.view(torch.uint8), scales.shape[-1] * group
    starts = torch.arange(count) * (bits := stream.shape[-1] * 8 // count)
    low, high = (stream[..., (starts // 8 + step).clamp(max=stream.shape[-1] - 1)].short() for step in (0, 1))
    codes = ((low | high << 8) >> (starts % 8).short()) & (2**bits - 1)
    values = codes.unflatten(-1, (-1, group)) * scales.float()[..., None] + biases.float()[..., None]
    return values.flatten(-2).to(scales.dtype)
