"""Causal attention for training in bf16 on a CPU, a block of queries at a time.

torch's fused kernel multiplies at a quarter of the rate of its plain products there, and computes much that the mask
then hides. The scores are rounded to bf16, as in transformers' eager attention.
"""

from collections.abc import Iterator
from typing import Any

import torch

BLOCK = 128


def _folded(states: torch.Tensor, groups: int) -> torch.Tensor:
    """From (row, head, token, width) to (row and key head, token, its query heads, width)."""
    return states.unflatten(1, (groups, -1)).transpose(2, 3).flatten(0, 1).contiguous()


def _unfolded(blocks: list[torch.Tensor], rows: int, length: int) -> torch.Tensor:
    return torch.cat(blocks, 1).unflatten(1, (length, -1)).unflatten(0, (rows, -1)).transpose(2, 3).flatten(1, 2)


def _blocks(q: torch.Tensor, k: torch.Tensor) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor]]:
    """For each block: its tokens, its queries, and their weights over the keys up to its end."""
    length, heads = q.shape[1:3]
    later = q.new_full((BLOCK, BLOCK), -torch.inf).triu(1).repeat_interleave(heads, 0)
    for start in range(0, length, BLOCK):
        part = slice(start, min(length, start + BLOCK))
        queries = q[:, part].flatten(1, 2)
        scores = queries @ k[:, : part.stop].mT
        scores[..., start:].add_(later[: queries.shape[1], : part.stop - start])
        yield part, queries, scores.softmax(-1)


class Causal(torch.autograd.Function):
    """Backward computes the weights again, so that memory grows with a row's length and not with its square."""

    @staticmethod
    def forward(ctx: Any, query: Any, key: Any, value: Any, scale: float) -> Any:
        q = _folded(query * scale, key.shape[1])
        k, v = (each.flatten(0, 1).contiguous() for each in (key, value))
        ctx.save_for_backward(q, k, v)
        ctx.scale = scale
        return _unfolded([weights @ v[:, : part.stop] for part, _, weights in _blocks(q, k)], len(key), q.shape[1])

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
        (q, k, v), rows = ctx.saved_tensors, len(grad)
        grad, grad_q = _folded(grad, len(k) // rows), []
        grad_k, grad_v = (torch.zeros(each.mT.shape) for each in (k, v))
        for part, queries, weights in _blocks(q, k):
            here, seen = grad[:, part].flatten(1, 2), slice(part.stop)
            grad_scores = torch.ops.aten._softmax_backward_data(here @ v[:, seen].mT, weights, -1, weights.dtype)
            grad_q.append(grad_scores @ k[:, seen])
            grad_k[..., seen].add_(queries.mT @ grad_scores)
            grad_v[..., seen].add_(here.mT @ weights)
        by_key = (each.mT.unflatten(0, (rows, -1)) for each in (grad_k, grad_v))
        return _unfolded(grad_q, rows, q.shape[1]).mul_(ctx.scale), *by_key, None
