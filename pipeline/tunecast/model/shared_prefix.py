"""Scores and generates many rows after one long prompt, whose keys and values are computed once.

transformers' cache would copy them for each row. Here the rows share one sequence, and a mask keeps them apart.
"""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers

from tunecast.data.packed import Tokens
from tunecast.model import head, packing

_NAME = "tunecast_shared_prefix"
QUERIES_AT_ONCE = 256
EVERY_ROW = -1


class Cache:
    """The keys and values so far, with the row and the position of each token."""

    def __init__(self, model: Any) -> None:
        self.model, self.layers = model, dict[Any, tuple[torch.Tensor, ...]]()
        self.rows = self.positions = torch.zeros(0, dtype=torch.long, device=model.device)

    def fork(self) -> "Cache":
        found = copy.copy(self)
        found.layers = dict(self.layers)
        return found

    @torch.no_grad()
    def extend(self, parts: dict[int, tuple[int, list[int]]]) -> dict[int, torch.Tensor]:
        """Takes each row's next position and tokens, and gives the head's input at those tokens."""
        flat = [(token, row, at) for row, (start, ids) in parts.items() for at, token in enumerate(ids, start)]
        ids, rows, positions = torch.tensor(flat, device=self.model.device).T
        self.rows, self.positions = torch.cat([self.rows, rows]), torch.cat([self.positions, positions])
        config = self.model.config.get_text_config()
        before, config._attn_implementation = config._attn_implementation, _NAME
        try:
            hidden = head.inputs_of(self.model, input_ids=ids[None], position_ids=positions[None], shared=self)
        finally:
            config._attn_implementation = before
        return dict(zip(parts, hidden[0].split([len(ids) for _, ids in parts.values()]), strict=True))


def _attend(module: Any, query: Any, key: Any, value: Any, mask: Any, *, shared: Cache, **options: Any) -> Any:
    if module in shared.layers:
        key, value = (torch.cat(pair, 2) for pair in zip(shared.layers[module], (key, value), strict=True))
    shared.layers[module] = key, value
    old, results = key.shape[2] - query.shape[2], []
    for part in query.split(QUERIES_AT_ONCE, 2):
        new = slice(old, old := old + part.shape[2])
        rows, back = shared.rows[:old], shared.positions[new, None] - shared.positions[:old]
        visible = ((rows == EVERY_ROW) | (rows == shared.rows[new, None])) & (back >= 0)
        if window := options.get("sliding_window"):
            visible &= back < window
        seen = key[:, :, :old], value[:, :, :old], visible
        results.append(packing.masked_attention(part, *seen, 0, options.get("scaling"), options.get("softcap")))
    return torch.cat(results, 2).transpose(1, 2).contiguous(), None


transformers.AttentionInterface.register(_NAME, _attend)


class SharedPrefix:
    """Each prompt that it is given must begin with `ids`, and go on after them."""

    def __init__(self, model: Any, ids: list[int]) -> None:
        self._model, self._length, self._cache = model, len(ids), Cache(model)
        self._cache.extend({EVERY_ROW: (0, ids)})

    @torch.no_grad()
    def log_probabilities(self, rows: Sequence[Tokens]) -> Iterator[torch.Tensor]:
        start = self._length
        hidden = self._cache.fork().extend({at: (start, row.ids[start:-1]) for at, row in enumerate(rows)})
        for at, row in enumerate(rows):
            yield head.logits(self._model, hidden[at][-sum(row.trained) :]).log_softmax(-1)

    @torch.no_grad()
    def generate(self, prompts: Sequence[list[int]], limits: Sequence[int], stops: Sequence[int]) -> list[list[int]]:
        cache, answers = self._cache.fork(), [list[int]() for _ in prompts]
        parts = {at: (self._length, prompt[self._length :]) for at, prompt in enumerate(prompts)}
        while parts:
            last = torch.stack([each[-1] for each in cache.extend(parts).values()])
            for at, token in zip(list(parts), head.logits(self._model, last).argmax(1).tolist(), strict=True):
                parts[at] = len(prompts[at]) + len(answers[at]), [token]
                answers[at].append(token)
                if token in stops or len(answers[at]) == limits[at]:
                    del parts[at]
        return answers
