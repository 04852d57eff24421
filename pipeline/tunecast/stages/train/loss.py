"""The summed cross-entropy of a batch's trained tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tunecast.data.packed import Tokens
from tunecast.model import flat

LOGITS_PER_CHUNK = 2**24


class _FrozenHead(torch.autograd.Function):
    """Takes each chunk's gradient while its logits are at hand, so they are neither kept nor computed twice."""

    @staticmethod
    def forward(ctx: Any, hidden: Any, weight: Any, labels: Any, chunk: int) -> Any:
        total = torch.zeros((), device=hidden.device)
        grads = []
        for states, wanted in zip(hidden.to(weight.dtype).split(chunk), labels.split(chunk), strict=True):
            scores = (states @ weight.T).log_softmax(-1, dtype=torch.float32)
            rows = torch.arange(len(wanted), device=wanted.device)
            total -= scores[rows, wanted].sum()
            if ctx.needs_input_grad[0]:
                scores.exp_()[rows, wanted] -= 1
                grads.append(scores.to(weight.dtype) @ weight)
        ctx.grads = grads
        return total

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
        return torch.cat(ctx.grads).float() * grad, None, None, None


def flat_loss(model: Any, rows: Sequence[Tokens], share: bool, sharded: bool = False) -> torch.Tensor:
    """Call it, and the backward pass, inside `flat.attention_by_row`.

    Each call of a `sharded` head is an exchange between all processes, so each process calls it exactly once.
    """
    batch = flat.flatten(rows, model.device, share)
    hidden, head = flat.hidden_states(model, batch), model.get_output_embeddings()
    config = model.config.get_text_config()
    chunk = len(hidden) if sharded else max(128, LOGITS_PER_CHUNK // config.vocab_size)
    plain = type(head) is torch.nn.Linear and head.bias is None and not head.weight.requires_grad
    if plain and not (sharded or getattr(config, "final_logit_softcapping", None)):
        return _FrozenHead.apply(hidden, head.weight, batch.labels, chunk)

    def chunk_loss(states: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(flat.logits(model, states), labels, reduction="sum")

    if len(hidden) <= chunk:
        return chunk_loss(hidden, batch.labels)
    pairs = zip(hidden.split(chunk), batch.labels.split(chunk), strict=True)
    return torch.stack([checkpoint(chunk_loss, *pair, use_reentrant=False) for pair in pairs]).sum()


def padded_loss(forward: Any, rows: Sequence[Tokens], device: Any) -> torch.Tensor:
    return functional.cross_entropy(*flat.padded_logits(forward, rows, device), reduction="sum")
