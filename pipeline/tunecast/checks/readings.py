"""Reads a GGUF's probabilities along fixed answers, and its greedy answers, from llama-server."""

import concurrent.futures
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tunecast import progress
from tunecast.checks.record import Reading
from tunecast.llamacpp.server import Refused, Server

T = TypeVar("T")
R = TypeVar("R")
LISTED = 60
"""Tokens asked for at each position. One that is not listed is given the probability of the last that is."""
FLOOR = -80.0


@dataclass
class Raw:
    listed: list[dict[int, float]]
    answer: list[float]
    greedy: list[int] | None = None

    @property
    def top(self) -> list[int]:
        return [next(iter(position)) for position in self.listed]

    def at(self, top_ids: Sequence[Sequence[int]]) -> Reading:
        picked = []
        for position, wanted in zip(self.listed, top_ids, strict=True):
            last = min(position.values())
            picked.append([position.get(token, last) for token in wanted])
        return Reading(log_probabilities=picked, top=self.top, answer=self.answer, greedy=self.greedy)


def side_by_side(server: Server, work: Callable[[T], R], items: Sequence[T], label: str) -> list[R]:
    """Keep every slot busy, so that the runtime computes many rows in each pass over the weights."""
    pool = concurrent.futures.ThreadPoolExecutor(server.slots)
    try:
        return list(progress.track(pool.map(work, items), label, len(items)))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def along(server: Server, prompt: Sequence[int], answer: Sequence[int], plain_token: int) -> Raw:
    """A grammar of tokens forces the answer, and the server reports the probabilities from before the grammar.

    `plain_token` is any token that prints as whole characters.
    """
    forced = "root ::= " + " ".join(f"<[{token}]>" for token in answer[:-1])
    entries: list[Any] = []
    if len(answer) > 1:
        try:
            reply = server.complete(prompt, len(answer), grammar=forced, n_probs=LISTED)
            followed = reply["tokens"][: len(answer) - 1] == list(answer[:-1]) and len(reply["tokens"]) == len(answer)
            entries = _aligned(reply["tokens"], reply.get("completion_probabilities", [])) if followed else []
        except Refused:
            server.ask("/health")
    raw = Raw([], [])
    for at, token in enumerate(answer):
        entry = entries[at] if entries else None
        if entry is None:
            reply = server.complete([*prompt, *answer[:at]], 1, n_probs=LISTED, logit_bias=[[plain_token, 1e4]])
            entry = reply["completion_probabilities"][0]
        listed = {each["id"]: _finite(each["logprob"]) for each in entry["top_logprobs"]}
        raw.listed.append(listed)
        own = _finite(entry["logprob"]) if entry["id"] == token else min(listed.values())
        raw.answer.append(listed.get(token, own))
    return raw


def _aligned(tokens: list[int], entries: list[Any]) -> list[Any]:
    """The server reports nothing for a token that ends in the middle of a character."""
    left = list(entries)
    return [left.pop(0) if left and left[0]["id"] == token else None for token in tokens]


def _finite(value: float | None) -> float:
    if value is None or math.isnan(value):
        raise Refused("its probabilities are NaN: the weights are damaged, or a value overflows")
    return max(value, FLOOR)
