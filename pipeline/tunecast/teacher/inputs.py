"""Rows from the user's own inputs, which the teacher answers."""

import collections
from collections.abc import Iterator
from dataclasses import dataclass

from tunecast.config.teacher import MOST_ROWS
from tunecast.data.columns import BadRow
from tunecast.data.encode import last_answer
from tunecast.data.questions import UNANSWERED, Questions
from tunecast.data.rows import recognised
from tunecast.data.shapes import Columns, Conversation
from tunecast.errors import InputError
from tunecast.sources.tables import DataFile
from tunecast.teacher.client import Teacher
from tunecast.teacher.replies import Question
from tunecast.teacher.rows import Assignment, Kept, Messages


@dataclass(frozen=True)
class Inputs:
    files: tuple[DataFile, ...]
    prompt: str | None
    most: int | None

    def plan(self, assignment: Assignment) -> tuple[list[Question], int]:
        """The first requests, and about how many more will follow from their replies."""
        return [assignment.question(asked) for asked, _ in self._read(Kept(None))], 0

    def make(self, teacher: Teacher, assignment: Assignment) -> Kept:
        rows = list(self._read(kept := Kept(None)))
        what = f"the prompts in {', '.join(each.label for each in self.files[:5])}"
        replies = teacher.ask([assignment.question(asked) for asked, _ in rows], what)
        for (asked, place), reply in zip(rows, replies, strict=True):
            if reply.problem:
                kept.left_out[reply.problem] += 1
            else:
                kept.add(asked, reply.text, source=place)
        return kept

    def _read(self, kept: Kept) -> Iterator[tuple[Messages, str]]:
        shapes, count, first = Questions(Columns(prompt=self.prompt)), 0, dict[str, str]()
        noted = collections.Counter[str]()
        for source in self.files:
            for line, cells in recognised(source, shapes):
                place, said = f"{source.label} line {line}", list[str]()
                try:
                    if not isinstance(shaped := shapes.read(cells), Conversation) or shaped.tools:
                        raise BadRow("it is raw text, or has tools")
                    *asked, own = shaped.messages[: last_answer(shaped) + 1]
                    said += ["have an answer of their own, which is not used"] * (UNANSWERED not in own["content"])
                    said += [f"have the field {name}, which is not read" for name in sorted(shapes.unused)]
                    if count == self.most:
                        said = ["are past teacher.rows, and are not used"]
                    elif kept.is_new(asked):
                        count += 1
                        yield asked, place
                except BadRow as error:
                    kept.left_out["unusable inputs"] += 1
                    said = [f"cannot be used: {error}"]
                noted.update(said)
                first = dict.fromkeys(said, place) | first
                if count > MOST_ROWS:
                    raise InputError(f"teacher.inputs has over {MOST_ROWS:,} rows, the limit. Set teacher.rows.")
        kept.warnings += [f"{rows:,} input(s) {what}. See {first[what]}." for what, rows in noted.most_common(10)]
