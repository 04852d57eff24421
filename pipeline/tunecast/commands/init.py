"""`tunecast init`: writes a commented config that fits a data file."""

import itertools
import json
import math
import os
import re
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tunecast.config.sections import Source
from tunecast.data import pictures
from tunecast.data.columns import as_text, cell, plain
from tunecast.data.preferences import BAD, GOOD, PreferenceColumns, Preferences
from tunecast.data.readers import files
from tunecast.data.shapes import MARKS, SIDES, Columns, Shapes, as_object
from tunecast.data.text_rows import Dataset
from tunecast.errors import InputError
from tunecast.evaluation.audit import ROWS_IN_BRIEF, audit
from tunecast.sources import tables
from tunecast.sources.sizes import size_of
from tunecast.store.artifacts import Store

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEAST_STEPS = 100
MOST_EPOCHS = 5
HELD_OUT_WANTED, FEWEST_TO_JUDGE = 100, 30
SMALL_MODEL = 1e9
BATCH = 16
# Words in a column's name, the most telling first.
ASKS = (
    "question", "prompt", "instruction", "query", "message", "request", "text", "input", "sentence", "review", "body",
    "source",
)  # fmt: skip
ANSWERS = (
    "answer", "response", "completion", "output", "reply", "chosen", "summary", "target", "label", "category", "intent",
    "class",
)  # fmt: skip
NEITHER = re.compile(r"\bid$|^system( prompt| message)?$|^rejected\b|^unnamed: \d+$")


def write_config(data: str, target: Path | None, model: str | None) -> tuple[Path, list[str]]:
    """Returns the config's path, and what was guessed."""
    remote = "://" in data
    file = tables.resolve([Source(path=data if remote else os.path.abspath(data))], "train", Store(), fetch=True)[0]  # noqa: PTH100
    name = re.sub(r"[^\w.-]+", "-", file.label.partition(".")[0]).strip("-") or "model"
    target = target or Path(f"{name}.yaml")
    if target.exists():
        raise InputError(f"{target} is there already. Name another with -o.")
    shapes = Shapes(Columns())
    read = (as_object(row) for _, row in itertools.islice(files.read(file, _is_header), ROWS_IN_BRIEF))
    rows = [row for row in read if isinstance(row, dict)]
    if not rows:
        raise InputError(f"{file.label} has no rows.")
    mapping, guesses = "  # The rows are in a known chat or text format, so they need no mapping.\n", []
    method, named = _method(rows), Columns()
    if not (method or shapes.fits(rows[0])):
        asked, answered = _guess_columns(rows)
        columns = ", ".join(" ".join(column.split()) for column in rows[0])
        mapping = (
            f"  # Columns: {columns}\n  prompt: {_quoted(f'{{{asked}}}')}\n  response: {_quoted(f'{{{answered}}}')}\n"
        )
        named = Columns(prompt=f"{{{asked}}}", response=f"{{{answered}}}")
        guesses.append(
            f"The model will read {{{asked}}} and learn to write {{{answered}}}. Change that if it is wrong."
        )
    longest = max(len(json.dumps(row, ensure_ascii=False, default=str).encode(errors="replace")) for row in rows)
    model = os.path.abspath(model) if model and Path(model).is_dir() else model  # noqa: PTH100
    holdout = min(0.2, max(0.05, round(HELD_OUT_WANTED / len(rows), 2)))
    held = round(holdout * len(rows))
    if held < FEWEST_TO_JUDGE:
        guesses.append(
            f"Only about {held} of the {len(rows):,} rows are held out, which is too few to tell whether tuning "
            "helped, unless it helps a lot. Add rows, or name a test file in data.eval."
        )
    steps = math.ceil(max(1, len(rows) - held) / BATCH)
    epochs = min(MOST_EPOCHS, math.ceil(LEAST_STEPS / steps))
    counted = f"{'at least ' if len(rows) == ROWS_IN_BRIEF else ''}{epochs * steps:,} steps"
    enough = (
        "more would learn so few rows by heart" if epochs * steps < LEAST_STEPS else f"about {LEAST_STEPS} are needed"
    )
    if method:
        guesses.append(f"The rows judge answers, so they are trained on in a {method} phase.")
    dataset = Dataset((file,), (), named, holdout, method or "sft")
    images = bool(pictures.survey([file], dataset.shapes, ROWS_IN_BRIEF))
    audited = audit([dataset], images, ROWS_IN_BRIEF)
    can_be_gated = sum(row.held_out for row in audited.rows) > 1 and not images
    guesses += audited.summary.lines
    text = (_PHASE if method else _TEXT).format(
        method=method,
        command=shlex.quote(" ".join(str(target).split())),
        name=_quoted(name),
        model=_quoted(model or DEFAULT_MODEL),
        data=_quoted(data if remote else os.path.relpath(data, target.parent)),
        mapping=mapping,
        batch=BATCH,
        epochs=f"{epochs}  # gives {counted}; {enough}",
        holdout=f"{holdout:g}  # about {held:,} rows, to judge the result on",
        gate=_GATE.format(metric=[*audited.task.metrics[::-1], "loss"][0]) if can_be_gated else "",
        rate=_rate(model or DEFAULT_MODEL),
        length=min(8192, max(512, 2 ** math.ceil(math.log2(longest / 2 + 128)))),
    )
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text(text, encoding="utf-8")
    return target, guesses


def _method(rows: list[dict[str, Any]]) -> str | None:
    """The phase that the rows call for, if they hold preferences."""
    if Preferences(Columns(), PreferenceColumns(), marked=False).fits(rows[0]):
        return "dpo"
    marks = {as_text(cell(row, name)).strip().lower() for row in rows for name in MARKS} - {""}
    return (
        "kto"
        if Preferences(Columns(), PreferenceColumns(), marked=True).fits(rows[0]) and marks and marks <= GOOD | BAD
        else None
    )


def _rate(model: str) -> str:
    """Most hub ids say the size, which spares a request."""
    named = re.search(r"(?i)(?<![a-z\d.])(\d+(?:\.\d+)?)([mb])(?![a-z\d])", model) if not Path(model).is_dir() else None
    size = None if named else size_of(model)
    count = float(named[1]) * (1e6 if named[2] in "mM" else 1e9) if named else size and size.parameters
    if not count:
        return "2.0e-4  # the model's size is unknown, and this rate is safe for any"
    if count < SMALL_MODEL:
        return f"1.0e-3  # a model of {count / 1e6:.3g}M parameters learns too slowly at the usual rate"
    return f"2.0e-4  # the usual rate for LoRA on a model of {count / 1e9:.2g}B parameters"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _named(names: Iterable[str], words: Sequence[str]) -> str | None:
    short = [(name, parts) for name in names if len(parts := re.findall(r"\w+", plain(name))) <= 3]
    return next((name for word in words for name, parts in short if word in parts), None)


def _is_header(names: Sequence[str]) -> bool:
    asked, answered = _named(names, ASKS), _named(names, ANSWERS)
    return (
        Shapes(Columns()).fits(names)
        or set(map(plain, names)) >= set(SIDES)
        or bool(asked and answered and asked != answered)
    )


def _guess_columns(rows: list[dict[str, Any]]) -> tuple[str, str]:
    """By name where a name tells, and otherwise the longest text as the prompt and the last column as the answer."""
    names = [name for name in rows[0] if name.strip() and not NEITHER.search(plain(name))]
    if len(names) < 2:
        raise InputError(f"A prompt and an answer need two columns, and the file has: {', '.join(rows[0])}.")
    answered = _named(names, ANSWERS)
    others = [name for name in names if name != answered]
    others.sort(key=lambda name: -sum(len(as_text(row.get(name))) for row in rows))
    asked = _named(others, ASKS) or (others[0] if answered or len(names) > 2 else names[0])
    answered = answered or [name for name in names if name != asked][-1]
    return " ".join(asked.split()), " ".join(answered.split())


_OPENING = """\
# tunecast preview {command}    shows the rows as the model sees them
# tunecast run {command}        trains, exports and checks
name: {name}
model: {model}   # a hub id or a folder
"""
_CLOSING = """\
export:
  quants: [Q4_K_M]       # or [auto], for the smallest file that keeps its quality
"""
_GATE = """\
gate:                    # publishes no file that is worse than the last release
  metric: {metric}
  max_drop: 0.02
"""
_TEXT = (
    _OPENING
    + """\
data:
  train: {data}
{mapping}\
  # system: You answer questions about ...
  holdout: {holdout}
  # eval: test.csv       # held-out rows of your own, in place of that slice
train:
  base: nf4              # QLoRA; 16bit for plain LoRA
  rank: 16
  alpha: 32
  learning_rate: {rate}
  batch_size: {batch}
  epochs: {epochs}
  max_length: {length}        # in tokens; longer rows are named and left out
"""
    + _CLOSING
    + "{gate}"
)
_PHASE = (
    _OPENING
    + """\
# adapter: outputs/earlier/adapter   # an earlier tuning to go on from
phases:
  - method: {method}
    data: {data}
    holdout: {holdout}
    learning_rate: 5.0e-5
    beta: 0.1            # higher keeps the model nearer to where it began
    batch_size: {batch}
    epochs: {epochs}
    max_length: {length}      # in tokens; longer rows are named and left out
"""
    + _CLOSING
)
