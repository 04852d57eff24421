"""The reference: what the model as trained did, kept so that checking needs no GPU and trusts no library."""

from pathlib import Path

from pydantic import BaseModel

from tunecast.data.encode import Example

TOP = 20
ALWAYS_ANSWERED = 8
"""Rows that get a greedy answer whatever their length, for people to read."""
SHORT_ANSWER = 32


class Reading(BaseModel):
    """One model along one row's answer. The lists have an entry for each position."""

    log_probabilities: list[list[float]]
    """Of the reference's top tokens."""
    top: list[int]
    answer: list[float]
    """The log-probability of the answer's own token."""
    greedy: list[int] | None = None
    """With the stop token, when the model stopped."""


class ReferenceRow(BaseModel):
    example: Example
    top_ids: list[list[int]]
    trained: Reading
    base: Reading
    """The same weights with the adapter off."""
    drift: Reading | None = None
    """In the reference of a model that differs on purpose: that model at the as-trained reference's top tokens."""


class Reference(BaseModel):
    probes: dict[str, list[int]]
    stops: list[int]
    rows: list[ReferenceRow]

    @classmethod
    def load(cls, path: Path) -> "Reference":
        return cls.model_validate_json(path.read_bytes())


def greedy_limit(index: int, example: Example, top: list[int], max_tokens: int) -> int:
    """How many tokens to generate for a row. None are needed where the scores already tell the answer."""
    answer = example.answer_ids
    if top == answer:
        return 0
    if top == answer[: len(top)] and example.answer is not None:
        return len(answer) + 1
    # A short answer may come out right in other tokens, which only generating can show.
    if index < ALWAYS_ANSWERED or (len(answer) <= SHORT_ANSWER and example.answer is not None):
        return min(len(answer) + 8, max_tokens)
    return 0


def known_start(example: Example, top: list[int]) -> list[int]:
    """The greedy answer up to and with its first token that is not the row's own."""
    agreed = next((at for at, token in enumerate(top) if token != example.answer_ids[at]), len(top))
    return top[: agreed + 1]
