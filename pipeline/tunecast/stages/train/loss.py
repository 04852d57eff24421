"""The cross-entropy of a batch's trained tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tunecast.data.packed import Tokens
from tunecast.model import head, packing, padded

LOGITS_PER_CHUNK = 2**24


class _FrozenHead(torch.autograd.Function):
    """Takes each chunk's gradient while its logits are at hand, so they are neither kept nor computed twice."""

    @staticmethod
    def forward(ctx: Any, hidden: Any, weight: Any, labels: Any, chunk: int, finish: head.Finish) -> Any:
        losses, grads = [], []
        for states, wanted in zip(hidden.to(weight.dtype).split(chunk), labels.split(chunk), strict=True):
            logits = states @ weight.T
            logits = logits if finish == head.Finish() else finish(logits.float())
            scores = logits.log_softmax(-1, dtype=torch.float32)
            rows = torch.arange(len(wanted), device=wanted.device)
            losses.append(-scores[rows, wanted])
            if ctx.needs_input_grad[0]:
                scores.exp_()[rows, wanted] -= 1
                if finish.cap:
                    scores *= 1 - logits.div_(finish.cap).square_()
                grads.append(scores.to(weight.dtype) @ weight)
        ctx.grads, ctx.scale = grads, finish.scale
        return torch.cat(losses)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
        return torch.cat(ctx.grads).float() * (grad[:, None] * ctx.scale), None, None, None, None


def token_losses(
    model: Any, rows: Sequence[Tokens], share: bool, sharded: bool = False, temperature: float = 1
) -> torch.Tensor:
    """Call it, and the backward pass, inside `packing.attention_by_row`.

    Each call of a `sharded` layer is an exchange between all processes, so each process makes exactly one pass.
    """
    try:
        hidden = packing.hidden_states(model, rows, share, one_pass=sharded)
    except head.Inseparable:
        return plain_token_losses(model, rows, temperature)
    wanted, layer = padded.labels(rows, model.device), model.get_output_embeddings()
    chunk = max(128, LOGITS_PER_CHUNK // model.config.get_text_config().vocab_size)
    if type(layer) is torch.nn.Linear and layer.bias is None and not layer.weight.requires_grad:
        finish = head.finish_of(model)
        finish = head.Finish(finish.scale / temperature, finish.cap and finish.cap / temperature)
        return _FrozenHead.apply(hidden, layer.weight, wanted, chunk, finish)

    def chunk_loss(states: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(head.logits(model, states) / temperature, labels, reduction="none")

    if len(hidden) <= chunk:
        return chunk_loss(hidden, wanted)
    pairs = zip(hidden.split(chunk), wanted.split(chunk), strict=True)
    return torch.cat([checkpoint(chunk_loss, *pair, use_reentrant=False) for pair in pairs])


def plain_token_losses(model: Any, rows: Sequence[Tokens], temperature: float = 1) -> torch.Tensor:
    """By the model's own forward and head, on padded rows."""
    passes = [[row] for row in rows] if hasattr(model, "image_processor") else [rows]
    logits = torch.cat([padded.own_logits(model, each) for each in passes]) / temperature
    return functional.cross_entropy(logits, padded.labels(rows, model.device), reduction="none")
