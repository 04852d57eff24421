"""The exam that the original, the trained model and every file sit alike: held-out rows, and general prompts."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from tunecast.checks import general, scores
from tunecast.checks.record import ALWAYS_ANSWERED, Reading, Reference, ReferenceRow
from tunecast.checks.scores import RowScore
from tunecast.data.encode import Example, read_examples
from tunecast.store.content import Content
from tunecast.tokenizer.chat import Chat

SHEET, GENERAL = "sheet.json", "general.json"
GENERAL_TOKENS = 32
GENERAL_LISTED = 400
"""A token further down than this counts as the last of them, in torch too, so that models and files compare."""


class Sheet(BaseModel):
    """How one model did. Either list stops where time ran out."""

    rows: list[RowScore] = []
    general: list[RowScore] = []
    """Against the original."""

    @classmethod
    def load(cls, folder: Path) -> "Sheet":
        return cls.model_validate_json((folder / SHEET).read_bytes())

    @property
    def general_kl(self) -> float | None:
        return scores.figures(self.general).kl if self.general else None


@dataclass(frozen=True)
class Exam:
    tokenizer: Content
    held_out: Content | None
    samples: int
    stops: tuple[int, ...]
    max_tokens: int
    in_full: bool
    """Whether a metric reads whole answers. Exact match needs them only as far as they are right."""
    cut: bool
    """Whether answers, and the expected ones, end after `max_tokens`. That does no harm to chrF."""
    general: Content | None = None
    """The original's readings on the general prompts."""

    def without_rows(self) -> "Exam":
        return dataclasses.replace(self, held_out=None, samples=0, in_full=False, cut=False)

    def examples(self) -> list[Example]:
        return read_examples(self.held_out.path, self.samples) if self.held_out else []

    def general_rows(self) -> list[ReferenceRow]:
        return Reference.load(self.general.path).rows if self.general else []

    def room(self, example: Example) -> int:
        """The tokens that an answer may take."""
        room = len(example.answer_ids) + max(16, len(example.answer_ids) // 2)
        return min(room, self.max_tokens) if self.cut else room

    def must_write(self, index: int, example: Example, start: str) -> bool:
        """Whether to generate an answer that leaves the expected tokens with the text `start`."""
        could_match = example.answer is not None and example.answer.strip().startswith(start.strip().rstrip("\ufffd"))
        return self.in_full or could_match or index < ALWAYS_ANSWERED

    def mark(self, chat: Chat, example: Example, reading: Reading) -> RowScore:
        """A row's loss, text and exactness. It is held against no other model, so it has no KL."""
        alone = ReferenceRow(example=example, top_ids=[], trained=reading, base=reading)
        return scores.score(alone, reading, self.stops, chat.decode)

    def mark_general(self, chat: Chat, rows: Sequence[ReferenceRow], readings: Sequence[Reading]) -> list[RowScore]:
        return [scores.score(row, each, self.stops, chat.decode) for row, each in zip(rows, readings, strict=True)]


def shown(rows: Sequence[ReferenceRow]) -> list[list[int]]:
    return [row.example.prompt_ids for row in rows[: general.SHOWN]]
