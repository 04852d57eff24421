"""What a torch model predicts along fixed answers, and what it says when left to itself."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers

from tunecast.data.packed import Tokens
from tunecast.model import flat, head, padded, seeing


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
        with flat.attention_by_row(model):
            hidden = flat.hidden_states(model, rows)
    except head.Inseparable:
        yield from (padded.own_logits(model, [row]).log_softmax(-1) for row in rows)
        return
    counts = [sum(row.trained[1:]) for row in rows]
    by_row = hidden.split(counts)
    for part in batches(counts, 256):
        yield from head.logits(model, torch.cat(by_row[part])).log_softmax(-1).split(counts[part])


@torch.no_grad()
def greedy(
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
    sees = hasattr(model, "sight")
    for part in batches(
        [len(prompt) + limit for prompt, limit in zip(prompts, limits, strict=True)], 4096 * (not sees)
    ):
        longest = max(map(len, prompts[part]))
        ids = torch.tensor([[stops[0]] * (longest - len(prompt)) + prompt for prompt in prompts[part]])
        mask = torch.tensor([[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts[part]])
        inputs = {"input_ids": ids.to(model.device), "attention_mask": mask.to(model.device)}
        written = model.generate(
            **(seeing.inputs(model, *prompts[part]) if sees else inputs),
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
