"""A user's decisions on rows, to accept, correct or drop each, and the rows as they then are."""

import contextlib
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tunecast.data.columns import as_text, cell, plain
from tunecast.data.readers import files
from tunecast.data.readers.json_rows import Number
from tunecast.data.rows import recognised
from tunecast.data.text_rows import Dataset, TextRow, text_row
from tunecast.errors import InputError
from tunecast.outcome import AuditFinding
from tunecast.sources.tables import DataFile

DECISIONS = ("accept", "correct", "drop")
MODEL_LABELLED = "model-labelled.jsonl"
"""A teacher's rows. Their lines move when more are made, and no two have one prompt, so that finds each."""
NEEDED = {"file", "line", "decision"}


class Decision(NamedTuple):
    file: str
    line: int
    prompt: str
    """If it is given, the row must still have it."""
    decision: str
    correction: str = ""
    answer: str = ""
    """Likewise."""

    @property
    def place(self) -> str:
        return f"{self.file} line {self.line}"

    def save(self, path: Path) -> None:
        path.parent.mkdir(exist_ok=True)
        with path.open("a", encoding="utf-8") as file:
            print(json.dumps(self._asdict()), file=file)


Key = tuple[str, int, str, str]
Decisions = dict[Key, Decision]


def key(row: TextRow | Decision | AuditFinding) -> Key:
    """A spreadsheet may have put an apostrophe before a text, or changed its line ends."""
    prompt, answer = (" ".join(text.split()).lstrip("'").strip() for text in (row.prompt, row.answer or ""))
    return row.file, 0 if row.file == MODEL_LABELLED and prompt else row.line, prompt, answer


def read(source: DataFile) -> Decisions:
    """A later one on the same row holds. A row with none is passed over, so that the audit's table can be filled in."""
    found: Decisions = {}
    for number, row in files.read(source, lambda names: set(map(plain, names)) >= NEEDED):
        if missing := sorted(NEEDED - set(map(plain, row if isinstance(row, dict) else ()))):
            raise InputError(f"{source.label} has no column {missing[0]}. It needs file, line and decision.")
        said = {name: as_text(cell(row, name)).strip() for name in (*Decision._fields, "suggestion")}
        place, word = f"{source.label} line {number}", said["decision"].lower() or "correct" * bool(said["correction"])
        if not word:
            continue
        if word not in DECISIONS:
            raise InputError(f"{place}: the decision is accept, correct or drop, not {said['decision'][:40]!r}.")
        if not said["line"].removesuffix(".0").isdecimal():
            raise InputError(f"{place}: line is a number, not {said['line'][:40]!r}.")
        # The audit's table has an apostrophe before a label such as -1.
        answer = said["correction"] or said["suggestion"].removeprefix("'")
        if word == "correct" and not answer:
            raise InputError(f"{place}: to correct the row, give its answer in the column correction.")
        made = Decision(said["file"], int(float(said["line"])), said["prompt"], word, answer, said["answer"])
        found[key(made)] = made
    return found


def applied(dataset: Dataset, source: DataFile, decisions: Decisions, met: list[Decision]) -> Iterator[Any]:
    """The file's rows, with every field that they had. The decisions that were used are added to `met`."""
    shapes, lines = dataset.shapes, {line for file, line, *_ in decisions if file == source.label}

    def as_read(cells: Any) -> TextRow | None:
        with contextlib.suppress(InputError):
            return text_row(shapes.read(cells), source.label, line, 0, 0, dataset.method == "sft")
        return None

    for line, cells in recognised(source, shapes):
        if isinstance(cells, dict):
            cells = {name: value.text if isinstance(value, Number) else value for name, value in cells.items()}
        row = as_read(cells) if lines & {line, 0} else None
        prompt, answer = key(row)[2:] if row else ("", "")
        keys = itertools.product([source.label], (line, 0), (prompt, ""), (answer, ""))
        decided = next((decisions[each] for each in keys if each in decisions), None)
        met += filter(None, [decided])
        if decided and decided.decision == "correct":
            if row and _is_object(row.answer or "") and not _is_object(decided.correction):
                raise InputError(f"{decided.place}: its answer is JSON, so the correction is the whole object too.")
            wanted = row and row.answer is not None and row._replace(answer=decided.correction)
            tried = _with_one_change(cells, row.answer or "", decided.correction) if row else ()
            if (cells := next((each for each in tried if wanted and as_read(each) == wanted), None)) is None:
                raise InputError(f"{decided.place}: its answer is no one cell or turn, so the row can only be dropped.")
        if not decided or decided.decision != "drop":
            yield cells


def _is_object(text: str) -> bool:
    with contextlib.suppress(ValueError, RecursionError):
        return isinstance(json.loads(text), dict)
    return False


def _with_one_change(value: Any, old: str, new: str) -> Iterator[Any]:
    """Copies of a row of any shape, each with the answer put in another place. A thought before it stays."""
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from (value | {name: each} for each in _with_one_change(inner, old, new))
    elif isinstance(value, list):
        for at, inner in enumerate(value):
            yield from ([*value[:at], each, *value[at + 1 :]] for each in _with_one_change(inner, old, new))
    if not isinstance(value, list) and (text := as_text(value).rstrip()).endswith(old.rstrip()):
        yield text.removesuffix(old.rstrip()) + new
