"""Reads a GGUF's probabilities along fixed answers, and its greedy answers, from llama-server."""

import concurrent.futures
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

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
    prompt_tokens: int = 0
    """As the runtime counts them."""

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


def along(server: Server, prompt: Sequence[int], answer: Sequence[int], count: int = LISTED) -> Raw:
    """A grammar of tokens forces the answer, and the server reports the probabilities from before the grammar."""
    raw = Raw([], [])
    while (at := len(raw.answer)) < len(answer):
        run = list(itertools.takewhile(server.can_force, answer[at:-1]))
        reply = server.complete([*prompt, *answer[:at]], len(run) + 1, grammar=server.forcing(run), n_probs=count)
        entries = reply.get("completion_probabilities", [])
        if len(entries) != len(run) + 1 or reply["tokens"][: len(run)] != run:
            raise Refused("it cannot be made to write a held-out answer, so its tokens or weights are damaged")
        raw.prompt_tokens = raw.prompt_tokens or reply["tokens_evaluated"]
        for token, entry in zip(answer[at:], entries, strict=False):
            raw.listed.append(listed := {each["id"]: _finite(each["logprob"]) for each in entry["top_logprobs"]})
            own = _finite(entry["logprob"]) if entry["id"] == token else min(listed.values())
            raw.answer.append(listed.get(token, own))
    return raw


def _finite(value: float | None) -> float:
    if value is None or math.isnan(value):
        raise Refused("its probabilities are NaN: the weights are damaged, or a value overflows")
    return max(value, FLOOR)
