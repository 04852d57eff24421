"""The one way in which a model is asked, whether it runs in PyTorch or in llama-server."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

from tunecast.evaluation.answers import Answer, Logprobs, Query

MORE_TOKENS = 8
"""How far at a time an answer is followed past the length of the row's own."""
UNANSWERED_AT_ONCE = 24


class OutOfTime(Exception):
    """A backend's time budget is spent."""


class Backend(Protocol):
    stops: set[int]

    @property
    def slow(self) -> bool:
        """Whether each token is so costly that none is written only for people to read."""

    def logprobs(self, queries: Sequence[Query]) -> Iterator[Logprobs]: ...

    def generate(self, prompts: Sequence[list[int]], limits: Sequence[int]) -> Iterator[list[int]]:
        """Greedily. Each answer ends with one of `stops`, or at its limit."""

    def decode(self, ids: list[int]) -> str: ...


def evaluate(
    backend: Backend,
    queries: Sequence[Query],
    known: Iterable[Answer] = (),
    keep: Callable[[Answer], object] = lambda answer: None,
) -> list[Answer]:
    """An answer for each query. The model is asked only for what its `known` answers lack, and `keep` gets each gain.

    Log-probabilities come first. They tell the greedy answer up to its first token that is not the row's, so a right
    answer is never generated, and a wrong one only from there.
    """
    earlier = {each.key: each for each in known}
    rows = [_Row(backend, query, earlier.get(query.key)) for query in queries]

    def take_logprobs(rows: Sequence[_Row]) -> None:
        if pending := [row for row in rows if row.lacks_logprobs()]:
            for row, found in zip(pending, backend.logprobs([row.query for row in pending]), strict=True):
                row.add_logprobs(found)
                keep(row.answer)

    def generate(rows: Sequence[_Row]) -> None:
        while pending := [(row, count) for row in rows if (count := row.lacking(to_show=not backend.slow))]:
            prompts = [row.query.example.prompt_ids + row.answer.ids for row, _ in pending]
            for (row, _), more in zip(pending, backend.generate(prompts, [count for _, count in pending]), strict=True):
                row.add_ids(row.answer.ids + more)
                keep(row.answer)

    with contextlib.suppress(OutOfTime):
        # A prompt with no answer is scored along the model's own. A few at a time, since time may run out.
        unanswered = [row for row in rows if row.query.listed and not row.query.along]
        for start in range(0, len(unanswered), UNANSWERED_AT_ONCE):
            generate(part := unanswered[start : start + UNANSWERED_AT_ONCE])
            for row in part:
                row.query = dataclasses.replace(row.query, along=row.answer.ids)
            take_logprobs(part)
        take_logprobs(rows)
        generate(rows)
    return [row.finished() for row in rows]


class _Row:
    """One query, with its answer so far."""

    def __init__(self, backend: Backend, query: Query, known: Answer | None) -> None:
        self.backend, self.query, self.answer = backend, query, Answer(key=query.key)
        if known:
            found = known.logprobs
            listed = len(found.top_ids[0]) if found.top_ids else 0
            if known.ids:
                self.add_ids(known.ids, known.stopped)
            if len(found.top) == len(query.along) and bool(listed) == bool(query.listed) and not query.top_ids:
                self.add_logprobs(found)

    def lacks_logprobs(self) -> bool:
        return len(self.answer.logprobs.top) < len(self.query.along)

    def add_logprobs(self, found: Logprobs) -> None:
        self.answer.logprobs = found.model_copy(update={"greedy": self.answer.logprobs.greedy})
        agreed = next((at for at, token in enumerate(found.top) if token != self.query.along[at]), len(found.top))
        if not self.answer.ids:
            self.add_ids(found.top[: agreed + 1])

    def add_ids(self, ids: list[int], stopped: bool = False) -> None:
        kept = ids[: self.query.limit or None]
        self.answer.logprobs.greedy = kept
        self.answer.stopped = bool(kept) and (kept[-1] in self.backend.stops or (stopped and kept == ids))

    def lacking(self, to_show: bool) -> int:
        """How many more tokens to generate."""
        wanted = max(self.query.needed, self.query.shown if to_show else 0)
        have, example = len(self.answer.ids), self.query.example
        if self.answer.stopped or have >= self.query.limit or self.answer.ids == example.answer_ids != []:
            return 0
        if have < wanted:
            return min(wanted, self.query.limit) - have
        text, thoughts = self.backend.decode(self.answer.ids), self.query.thoughts
        thinks = text.lstrip().startswith(thoughts.openings) or thoughts.have_ended(example.answer or "")
        if thinks and example.answer is not None and not thoughts.have_ended(text):
            return self.query.limit - have
        start = thoughts.answer(text).rstrip("\ufffd")
        if not any(each.startswith(start) for each in self._right()):
            return 0
        return min(max(len(example.answer_ids), have) + MORE_TOKENS, self.query.limit) - have

    def _right(self) -> list[str]:
        """A tokenizer may normalize the row's text, and a model can write only what the tokenizer gives back."""
        example = self.query.example
        if example.answer is None:
            return []
        return list(map(self.query.thoughts.answer, (example.answer, self.backend.decode(example.answer_ids[:-1]))))

    def finished(self) -> Answer:
        answer, ids = self.answer, self.answer.ids
        answer.done = not (self.lacks_logprobs() or self.lacking(to_show=False))
        if not (answer.done and ids):
            return answer
        whole = self.backend.decode(ids[:-1] if answer.stopped else ids)
        if self.query.example.answer is not None:
            answer.exact = answer.stopped and self.query.thoughts.answer(whole) in self._right()
        if answer.exact or ids == self.query.example.answer_ids:
            answer.text = whole
        elif (most := max(self.query.needed, self.query.shown)) and not self.lacking(to_show=True):
            # A longer answer that happens to be stored is cut, so that the text does not depend on what is stored.
            answer.text = whole if len(ids) <= most else self.backend.decode(ids[:most])
        return answer
