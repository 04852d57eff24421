"""Reads a job's rows as plain text, with no tokenizer, for the data audit and the baselines."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tunecast.data import groups, pictures
from tunecast.data.columns import BadRow
from tunecast.data.duplicates import duplicate_key
from tunecast.data.encode import prompt_texts, scored_turn, texts_digest, trained_turns
from tunecast.data.logs.selection import LoggedRow
from tunecast.data.preferences import PreferenceColumns, Preferences
from tunecast.data.questions import Questions
from tunecast.data.rows import Reader, is_for_training, is_held_out
from tunecast.data.shapes import Columns, Conversation, Shapes
from tunecast.data.thoughts import Thoughts
from tunecast.errors import InputError
from tunecast.objectives import OBJECTIVES
from tunecast.objectives.base import RowKind
from tunecast.sources.tables import DataFile
from tunecast.store.content import unkeyed
from tunecast.store.hashing import digest
from tunecast.vision.image_store import ImageNames

LONGEST_PROMPT = 2000
"""In characters. Of a longer one the start and the end are kept."""
_SINGLE_MESSAGE_ROLES = (["user"], ["system", "user"])


@dataclass(frozen=True)
class Dataset:
    """The rows of `data`, or of one phase."""

    train: tuple[DataFile, ...]
    eval: tuple[DataFile, ...]
    columns: Columns
    holdout: float | None
    method: str = "sft"
    preference_columns: PreferenceColumns = PreferenceColumns()
    group: str | None = unkeyed(default=groups.NONE)
    """The setting `data.group`. It is left out of keys, which a stage with grouped rows gets from its own field."""

    def grouping(self) -> groups.Grouping:
        return groups.find(self.train, self.columns, self.group) if self.holdout else groups.Grouping()

    @property
    def has_answers(self) -> bool:
        return OBJECTIVES[self.method].rows is RowKind.ANSWERS

    @property
    def shapes(self) -> Shapes:
        return shapes_for(OBJECTIVES[self.method].rows, self.columns, self.preference_columns)


def shapes_for(kind: RowKind, columns: Columns, preference_columns: PreferenceColumns) -> Shapes:
    """Return the reader for one kind of rows."""
    if kind in (RowKind.PAIRS, RowKind.MARKED):
        return Preferences(columns, preference_columns, marked=kind is RowKind.MARKED)
    return Questions(columns) if kind is RowKind.PROMPTS else Shapes(columns)


class TextRow(NamedTuple):
    """One row's prompt and answer as plain text, with its location and split."""

    file: str
    line: int
    training: int
    """The index of the job's training that it belongs to, from 0."""
    held_out: bool
    duplicate_key: str
    """The key that it shares with its near-duplicates."""
    context: str
    """A hash of its system prompt and tools."""
    prompt: str
    answer: str | None
    """The answer without its reasoning, or its tool calls as JSON. None unless it is a supervised target."""
    calls: bool = False
    whole: bool = False
    """Whether `prompt` is the row's complete prompt, so that the row can serve as a few-shot example."""
    other_turns: tuple[str, ...] = ()
    """The near-duplicate keys of the prompts of its other trained turns."""
    is_logged: bool = False
    """Whether it is a call from a log."""
    group: str = ""
    """Identifies the related rows that are on its side of the split. Empty if rows are not grouped."""
    is_single_message: bool = False
    """Whether its prompt is one user message, after a system prompt at most, with no tools."""
    has_reasoning: bool = False

    @property
    def is_preference(self) -> bool:
        """Whether it belongs to a phase on preferences or rewards."""
        return not self.context

    @property
    def place(self) -> str:
        return f"{self.file} line {self.line}"


def read(
    dataset: Dataset, training: int, images: bool, most: int | None, grouping: groups.Grouping | None = None
) -> Iterator[TextRow | None]:
    """Yield up to `most` rows of each file and of the logs together, with None in place of a row that cannot be used.

    A caller that has the dataset's `grouping` can pass it, which saves a pass over all the rows.
    """
    shapes, grouping, image_names = dataset.shapes, grouping or dataset.grouping(), ImageNames(Path())
    for sources, holdout in ((dataset.train, dataset.holdout or 0), (dataset.eval, 1)):
        for source, line, cells in Reader(sources, shapes, most):
            read_row = pictures.reader(shapes, image_names, source.file.path.parent) if images else shapes.read
            try:
                split_hash = grouping.hashes.get((source.label, line)) if sources is dataset.train else None
                share = 0 if holdout < 1 and is_for_training(cells) else holdout
                row = text_row(read_row(cells), source.label, line, training, share, dataset.has_answers, split_hash)
                yield row._replace(is_logged=True) if isinstance(cells, LoggedRow) else row
            except BadRow:
                yield None
            except InputError as error:
                raise InputError(f"{source.label}: {error}") from error


def text_row(
    shaped: Conversation | str,
    file: str,
    line: int,
    training: int,
    holdout: float,
    imitated: bool = True,
    split_hash: str | None = None,
) -> TextRow:
    """Convert a conversation or raw text to a `TextRow`. `imitated` says whether its answer is a supervised target."""
    group = (split_hash or "")[:8]
    if isinstance(shaped, str):
        held_out, prompt = is_held_out(split_hash or digest(shaped), holdout), _truncate_middle(shaped)
        return TextRow(file, line, training, held_out, duplicate_key(shaped), digest(shaped), prompt, None, group=group)
    turns, scored = trained_turns(shaped), scored_turn(shaped)
    *before, last = shaped.messages[: scored + 1]
    prompt_turns, calls = prompt_texts(before), [call["function"] for call in last.get("tool_calls", ())]
    context: Any = [[message["content"] for message in before if message["role"] == "system"], shaped.tools]
    answer = json.dumps(calls, ensure_ascii=False) if calls else Thoughts().answer(last["content"])
    return TextRow(
        file=file,
        line=line,
        training=training,
        held_out=is_held_out(split_hash or texts_digest(prompt_texts(shaped.messages[: turns[-1]])), holdout),
        duplicate_key=duplicate_key(prompt_turns),
        context=digest(context)[:16] if imitated else "",
        prompt=prompt_text(before),
        answer=answer if imitated else None,
        calls=bool(calls),
        whole=len(prompt_turns) == 1 and len(prompt_turns[0]) <= LONGEST_PROMPT,
        other_turns=tuple(duplicate_key(prompt_texts(shaped.messages[:index])) for index in turns if index != scored),
        group=group,
        is_single_message=not shaped.tools and [message["role"] for message in before] in _SINGLE_MESSAGE_ROLES,
        has_reasoning="thinking" in last or Thoughts().have_ended(last["content"]),
    )


def prompt_text(messages: list[Any]) -> str:
    """Join the texts of all turns but the system prompt, and shorten the result if it is long."""
    return _truncate_middle("\n".join(prompt_texts(messages)))


def _truncate_middle(text: str) -> str:
    half = LONGEST_PROMPT // 2
    return text if len(text) <= LONGEST_PROMPT else f"{text[:half]} … {text[-half:]}"


def supervised_rows(rows: list[TextRow]) -> list[TextRow]:
    """Return the training rows that have answers, except those that a later phase has corrected."""
    answered = [row for row in rows if row.answer is not None and not row.held_out]
    latest = {row.duplicate_key: row.training for row in answered}
    return [row for row in answered if row.training == latest[row.duplicate_key]]
