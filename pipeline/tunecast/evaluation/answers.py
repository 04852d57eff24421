"""What a model is asked about a row, and what it gives: log-probabilities along the row's answer, and its own."""

import contextlib
import gzip
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from tunecast.data.encode import Example
from tunecast.data.thoughts import Thoughts
from tunecast.store.hashing import digest

ANSWERS, DRAFT = "answers.jsonl.gz", "answers.jsonl"
TOP = 20
"""The tokens at each position that KL is taken over."""
FLOOR = -80.0


class Logprobs(BaseModel):
    """One model along one answer. The lists have an entry for each position."""

    log_probabilities: list[list[float]] = []
    """Of the tokens in `top_ids`, which are the model's own likeliest unless others were asked for."""
    top: list[int] = []
    answer: list[float] = []
    """The log-probability of the answer's own token."""
    greedy: list[int] | None = None
    """The model's own answer as far as it is known, with its stop token if it stopped."""
    top_ids: list[list[int]] = []
    prompt_tokens: int = Field(default=0, exclude=True)
    """As llama.cpp counts them."""

    def at(self, top_ids: Sequence[list[int]]) -> "Logprobs":
        """At other tokens. One that is not listed gets the probability of the last that is."""
        picked = []
        for ids, values, wanted in zip(self.top_ids, self.log_probabilities, top_ids, strict=True):
            listed, last = dict(zip(ids, values, strict=True)), min(values)
            picked.append([listed.get(token, last) for token in wanted])
        return self.model_copy(update={"log_probabilities": picked, "top_ids": list(top_ids)})

    def unlisted(self) -> "Logprobs":
        return self.model_copy(update={"top_ids": [], "log_probabilities": []})


@dataclass(frozen=True)
class Query:
    example: Example
    along: list[int]
    """The tokens to take log-probabilities along."""
    limit: int = 0
    """The most tokens that the model's own answer may have."""
    needed: int = 0
    """How many of them the metrics read. An answer that may still match the row's is followed to its end."""
    shown: int = 0
    """How many to write for people to read, where that is quick."""
    listed: int = 0
    """How many of the model's likeliest tokens to keep at each position."""
    top_ids: list[list[int]] | None = None
    """The tokens to keep in their place."""
    thoughts: Thoughts = Thoughts()

    @property
    def key(self) -> str:
        return key_of(self.example)


def key_of(example: Example) -> str:
    return digest([example.prompt_ids, example.answer_ids])


class Answer(BaseModel):
    key: str
    """A hash of the ids that were asked, by which a stored answer is found again."""
    logprobs: Logprobs = Field(default_factory=Logprobs)
    stopped: bool = False
    done: bool = False
    """False when time ran out before the answer could be scored."""
    text: str | None = None
    """None when no metric or reader needs it."""
    exact: bool | None = None
    """Whether it stopped, and equals the row's own apart from a thought and surrounding white space."""

    @property
    def ids(self) -> list[int]:
        return self.logprobs.greedy or []


def read_answers(*paths: Path) -> list[Answer]:
    """A file that is absent has none, and a line of a draft that a kill cut short is left out."""
    found = []
    for path in filter(Path.is_file, paths):
        for line in (path.read_bytes() if path.name == DRAFT else gzip.decompress(path.read_bytes())).splitlines():
            with contextlib.suppress(ValidationError):
                found.append(Answer.model_validate_json(line))
    return found


def write_answers(path: Path, answers: Iterable[Answer]) -> None:
    """A general prompt lists hundreds of tokens at each position, so the unlikely ones keep three decimals."""
    lines = []
    for answer in answers:
        rounded = [[*at[:TOP], *(round(each, 3) for each in at[TOP:])] for at in answer.logprobs.log_probabilities]
        logprobs = answer.logprobs.model_copy(update={"log_probabilities": rounded})
        lines.append(answer.model_copy(update={"logprobs": logprobs}).model_dump_json())
    path.write_bytes(gzip.compress("\n".join(lines).encode(), 6, mtime=0))


def given(example: Example, text: str, thoughts: Thoughts) -> Answer:
    """A whole answer that comes as text, with no log-probabilities."""
    exact = thoughts.answer(text) == thoughts.answer(example.answer or "")
    return Answer(key=key_of(example), stopped=True, done=True, text=text, exact=exact)
