"""Takes any model's output head apart from its body, so that logits are made only where they are needed."""

import weakref
from dataclasses import dataclass
from typing import Any

import torch

_FINISHES: "weakref.WeakKeyDictionary[Any, Finish | None]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Finish:
    """What a model does to its head's output."""

    scale: float = 1
    cap: float | None = None

    def __call__(self, scores: torch.Tensor) -> torch.Tensor:
        scores = scores if self.scale == 1 else scores * self.scale
        return torch.tanh(scores / self.cap) * self.cap if self.cap else scores


class Inseparable(Exception):
    """The model does more to its head's output than scale and cap it, so only its own forward gives its logits."""


class _StandIn(torch.nn.Module):
    """Keeps the head's input, and gives known values in place of its output."""

    def __init__(self, head: Any, width: int) -> None:
        super().__init__()
        self.seen: list[torch.Tensor] = []
        self.weight = torch.empty(0, dtype=head.weight.dtype, device=head.weight.device)
        self.values = torch.logspace(-4, 2, width, device=head.weight.device)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        self.seen.append(hidden)
        return self.values[None, None].clone()


def inputs_of(model: Any, **inputs: Any) -> torch.Tensor:
    """Run the model's own forward, without its head, and return what the head would have been given."""
    if _FINISHES.get(model, True) is None:
        raise Inseparable
    head, config = model.get_output_embeddings(), model.config.get_text_config()
    model.set_output_embeddings(stand_in := _StandIn(head, config.vocab_size))
    try:
        # By its class, as a trainer puts its loss in the place of the model's forward.
        finished = type(model).forward(model, use_cache=False, **inputs).logits
    finally:
        model.set_output_embeddings(head)
    if model not in _FINISHES:
        cap = getattr(config, "final_logit_softcapping", None)
        _FINISHES[model] = _explain(stand_in.values, finished.flatten(), cap) if len(stand_in.seen) == 1 else None
    if _FINISHES[model] is None:
        raise Inseparable
    return stand_in.seen[0]


def _explain(given: torch.Tensor, finished: torch.Tensor, cap: float | None) -> Finish | None:
    if finished.shape != given.shape:
        return None
    scale = float(f"{float(finished[0] / given[0]):.6g}")
    candidates = Finish(scale), Finish(scale, cap)
    return next((each for each in candidates if torch.allclose(each(given), finished.float(), 1e-4, 0)), None)


def finish_of(model: Any) -> Finish:
    """Known once `inputs_of` has returned."""
    finish = _FINISHES[model]
    assert finish
    return finish


def logits(model: Any, hidden: torch.Tensor) -> torch.Tensor:
    return finish_of(model)(model.get_output_embeddings()(hidden).float())
