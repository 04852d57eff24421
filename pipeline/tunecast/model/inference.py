"""What a torch model predicts along fixed answers, and what it says when left to itself."""

import functools
import platform
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers

from tunecast.data.packed import Tokens
from tunecast.model import head, packing, padded, vision_inputs
from tunecast.model.hardware import Device

WORTH_ONEDNN = 2**18
"""Weights in a layer. For fewer, the call costs more than it saves."""


def use_onednn(model: Any, device: Device) -> None:
    """torch gives float32 products to MKL, which takes twice as long as oneDNN on AMD's CPUs, and on a few rows."""
    if device == Device() and platform.machine() == "x86_64" and torch.backends.mkldnn.is_available():
        for layer in model.modules():
            if type(layer) is torch.nn.Linear and layer.in_features * layer.out_features >= WORTH_ONEDNN:
                layer.forward = functools.partial(_linear, layer)


def _linear(layer: Any, given: torch.Tensor) -> torch.Tensor:
    if not given.numel():
        return type(layer).forward(layer, given)
    found = torch.nn.functional.linear(given.reshape(-1, given.shape[-1]).to_mkldnn(), layer.weight, layer.bias)
    return found.to_dense().view(*given.shape[:-1], -1)


def batches(lengths: Sequence[int], tokens: int) -> Iterator[slice]:
    """Runs of rows with up to `tokens` tokens in all, or a single longer row."""
    start = total = 0
    for index, length in enumerate(lengths):
        if total and total + length > tokens:
            yield slice(start, index)
            start, total = index, 0
        total += length
    if lengths:
        yield slice(start, len(lengths))


@torch.no_grad()
def log_probabilities(model: Any, rows: Sequence[Tokens]) -> Iterator[torch.Tensor]:
    """For each row, the distribution over the vocabulary at each of its trained tokens."""
    try:
        with packing.attention_by_row(model):
            hidden = packing.hidden_states(model, rows)
    except head.Inseparable:
        yield from (padded.own_logits(model, [row]).log_softmax(-1) for row in rows)
        return
    counts = [sum(row.trained[1:]) for row in rows]
    by_row = hidden.split(counts)
    for part in batches(counts, 256):
        yield from head.logits(model, torch.cat(by_row[part])).log_softmax(-1).split(counts[part])


@torch.no_grad()
def generate(
    model: Any,
    prompts: Sequence[list[int]],
    limits: Sequence[int],
    stops: Sequence[int],
    temperature: float | None = None,
) -> list[list[int]]:
    """Each answer ends with its stop token, unless it reached its limit first. A `temperature` samples instead."""
    sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {"do_sample": False}
    model.generation_config = transformers.GenerationConfig()
    answers = []
    has_vision = hasattr(model, "image_processor")
    for part in batches(
        [len(prompt) + limit for prompt, limit in zip(prompts, limits, strict=True)], 0 if has_vision else 4096
    ):
        longest = max(map(len, prompts[part]))
        ids = torch.tensor([[stops[0]] * (longest - len(prompt)) + prompt for prompt in prompts[part]])
        mask = torch.tensor([[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts[part]])
        inputs = {"input_ids": ids.to(model.device), "attention_mask": mask.to(model.device)}
        written = model.generate(
            **(vision_inputs.inputs(model, *prompts[part]) if has_vision else inputs),
            max_new_tokens=max(limits[part]),
            **sampling,
            use_cache=True,
            eos_token_id=list(stops),
            pad_token_id=stops[0],
        )
        for tokens, limit in zip(written[:, longest:].tolist(), limits[part], strict=True):
            end = next((at + 1 for at, token in enumerate(tokens) if token in stops), len(tokens))
            answers.append(tokens[: min(end, limit)])
    return answers
