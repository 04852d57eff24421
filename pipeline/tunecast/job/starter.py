"""`tunecast init`: writes a commented config that fits a data file."""

import itertools
import json
import math
import os
import re
from pathlib import Path
from typing import Any

from tunecast.config.schema import Source
from tunecast.data import readers
from tunecast.data.columns import as_text, plain
from tunecast.data.shapes import Columns, Shapes
from tunecast.errors import InputError
from tunecast.sources import tables
from tunecast.store.artifacts import Store

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS_READ = 20_000
LEAST_STEPS = 100
BATCH = 16
ASKS = re.compile(r"\b(question|prompt|instruction|input|text|query|message|request|source|sentence|review|body)\b")
ANSWERS = re.compile(r"\b(answer|response|completion|output|reply|label|category|intent|target|class|summary)\b")


def write_config(data: str, target: Path | None, model: str | None) -> tuple[Path, list[str]]:
    """Returns the config's path, and what was guessed."""
    remote = "://" in data
    file = tables.resolve([Source(path=data if remote else os.path.abspath(data))], "train", Store(), fetch=True)[0]  # noqa: PTH100
    name = re.sub(r"[^\w.-]+", "-", file.label.partition(".")[0]).strip("-") or "model"
    target = target or Path(f"{name}.yaml")
    if target.exists():
        raise InputError(f"{target} is there already. Name another with -o.")
    shapes = Shapes(Columns())
    rows = [row for _, row in itertools.islice(readers.read(file, shapes.fits), ROWS_READ) if isinstance(row, dict)]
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
    longest = max(len(json.dumps(row, ensure_ascii=False, default=str).encode()) for row in rows)
    model = os.path.abspath(model) if model and Path(model).is_dir() else model  # noqa: PTH100
    text = _TEXT.format(
        command=" ".join(str(target).split()),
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


def _guess_columns(rows: list[dict[str, Any]]) -> tuple[str, str]:
    """By name where a name tells, and otherwise the longest text as the prompt and the last column as the answer."""
    names = [name for name in rows[0] if name.strip() and not re.search(r"\bid$", plain(name))]
    if len(names) < 2:
        raise InputError(f"A prompt and an answer need two columns, and the file has: {', '.join(rows[0])}.")
    answered = next((name for name in names if ANSWERS.search(plain(name))), None)
    others = sorted(
        (name for name in names if name != answered),
        key=lambda name: -sum(len(as_text(row.get(name))) for row in rows),
    )
    asked = next(
        (name for name in others if ASKS.search(plain(name))), others[0] if answered or len(names) > 2 else names[0]
    )
    return asked.strip(), (answered or [name for name in names if name != asked][-1]).strip()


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
