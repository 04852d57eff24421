"""Runs any causal model on a batch, in groups of rows of about one length, so that little of it is padding."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from tunecast.data.packed import Tokens
from tunecast.model import head, vision_inputs

SPARE_TOKENS = 64
"""A group takes rows while its padding is under this, or under an eighth of its tokens. Each pass has a cost too."""


def groups(lengths: Sequence[int]) -> list[list[int]]:
    """The indices of the rows, longest first."""
    found: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        joined = [lengths[each] for each in (*(found[-1] if found else ()), index)]
        if found and joined[0] * len(joined) - sum(joined) <= max(SPARE_TOKENS, sum(joined) / 8):
            found[-1].append(index)
        else:
            found.append([index])
    return found


def _stack(lists: Iterable[Sequence[int]], device: Any) -> torch.Tensor:
    """In a causal model, whatever pads the end of a row cannot affect it."""
    rows = [torch.tensor(list(values), dtype=torch.long) for values in lists]
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(device)


def _inputs(model: Any, rows: Sequence[Tokens]) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
    """The model's inputs, and which of their tokens precede a trained one. A row's last token predicts nothing."""
    device = model.device
    if hasattr(model, "image_processor"):
        [row] = rows
        return vision_inputs.inputs(model, row.ids[:-1]), _stack([row.trained[1:]], device).bool()
    ids = _stack((row.ids[:-1] for row in rows), device)
    mask = _stack(([1] * (len(row.ids) - 1) for row in rows), device)
    return {"input_ids": ids, "attention_mask": mask}, _stack((row.trained[1:] for row in rows), device).bool()


def labels(rows: Sequence[Tokens], device: Any) -> torch.Tensor:
    found = [token for row in rows for token, trained in zip(row.ids[1:], row.trained[1:], strict=True) if trained]
    return torch.tensor(found, dtype=torch.long, device=device)


def hidden_states(model: Any, rows: Sequence[Tokens], one_pass: bool = False) -> torch.Tensor:
    """The head's input at each token that precedes a trained one, in the order of the rows."""
    by_row: dict[int, torch.Tensor] = {}
    passes = [list(range(len(rows)))] if one_pass else groups([len(row.ids) for row in rows])
    for group in [[index] for index in range(len(rows))] if hasattr(model, "image_processor") else passes:
        inputs, wanted = _inputs(model, [rows[index] for index in group])
        by_row |= zip(group, head.inputs_of(model, **inputs)[wanted].split(wanted.sum(1).tolist()), strict=True)
    return torch.cat([by_row[index] for index in range(len(rows))])


def own_logits(model: Any, rows: Sequence[Tokens]) -> torch.Tensor:
    """The logits at those tokens by the model's own forward, which makes them at every token."""
    inputs, wanted = _inputs(model, rows)
    logits = type(model).forward(model, use_cache=False, **inputs).logits
    return logits.flatten(0, 1).index_select(0, wanted.flatten().nonzero().flatten()).float()
