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

from tunecast.config.schema import Source
from tunecast.data.columns import as_text, plain
from tunecast.data.readers import files
from tunecast.data.shapes import Columns, Shapes, as_object
from tunecast.errors import InputError
from tunecast.sources import tables
from tunecast.store.artifacts import Store

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS_READ = 20_000
LEAST_STEPS = 100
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
    read = (as_object(row) for _, row in itertools.islice(files.read(file, _is_header), ROWS_READ))
    rows = [row for row in read if isinstance(row, dict)]
    if not rows:
        raise InputError(f"{file.label} has no rows.")
    mapping, guesses = "  # The rows are in a known chat or text format, so they need no mapping.\n", []
    if not shapes.fits(rows[0]):
        asked, answered = _guess_columns(rows)
        columns = ", ".join(" ".join(column.split()) for column in rows[0])
        mapping = (
            f"  # Columns: {columns}\n  prompt: {_quoted(f'{{{asked}}}')}\n  response: {_quoted(f'{{{answered}}}')}\n"
        )
        guesses.append(
            f"The model will read {{{asked}}} and learn to write {{{answered}}}. Change that if it is wrong."
        )
    longest = max(len(json.dumps(row, ensure_ascii=False, default=str).encode(errors="replace")) for row in rows)
    model = os.path.abspath(model) if model and Path(model).is_dir() else model  # noqa: PTH100
    text = _TEXT.format(
        command=shlex.quote(" ".join(str(target).split())),
        name=_quoted(name),
        model=_quoted(model or DEFAULT_MODEL),
        data=_quoted(data if remote else os.path.relpath(data, target.parent)),
        mapping=mapping,
        batch=BATCH,
        epochs=min(10, math.ceil(LEAST_STEPS * BATCH / len(rows))),
        rate="2.0e-4" if model else "1.0e-3",
        length=min(8192, max(512, 2 ** math.ceil(math.log2(longest / 2 + 128)))),
    )
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text(text, encoding="utf-8")
    return target, guesses


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _named(names: Iterable[str], words: Sequence[str]) -> str | None:
    short = [(name, parts) for name in names if len(parts := re.findall(r"\w+", plain(name))) <= 3]
    return next((name for word in words for name, parts in short if word in parts), None)


def _is_header(names: Sequence[str]) -> bool:
    asked, answered = _named(names, ASKS), _named(names, ANSWERS)
    return Shapes(Columns()).fits(names) or bool(asked and answered and asked != answered)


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


_TEXT = """\
# tunecast preview {command}    shows the rows as the model sees them
# tunecast run {command}        trains, exports and checks
name: {name}
model: {model}   # a hub id or a folder
data:
  train: {data}
{mapping}\
  # system: You answer questions about ...
  # eval: test.csv       # default: 5% of train is held out
train:
  base: nf4              # QLoRA; 16bit for plain LoRA
  rank: 16
  alpha: 32
  learning_rate: {rate}  # about 1e-3 below 1B parameters, 2e-4 above
  batch_size: {batch}
  epochs: {epochs}
  max_length: {length}        # in tokens; longer rows are named and left out
export:
  quants: [Q4_K_M]       # or [auto], for the smallest file that keeps its quality
"""
