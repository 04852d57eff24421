"""The Python API. It runs the same job as the flows, without Prefect, so it works inside a notebook's event loop."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tunecast.commands.chat import open_chat
from tunecast.commands.plan import plan as foresee
from tunecast.commands.preview import preview as show_rows
from tunecast.commands.repair import repair as repair_file
from tunecast.commands.run import execute
from tunecast.commands.verify import verify as verify_file
from tunecast.config.load import ConfigSource
from tunecast.engine.run import Request
from tunecast.errors import CheckError, InputError, StageError
from tunecast.report import page
from tunecast.results import Preview, Result
from tunecast.sources import tables
from tunecast.store.artifacts import Store

Overrides = Sequence[str]
Location = str | os.PathLike[str]
Rows = Iterable[dict[str, Any]] | Location


def run(
    config: ConfigSource,
    overrides: Overrides = (),
    *,
    until: str | None = None,
    redo: str | None = None,
    train: Rows | None = None,
    eval: Rows | None = None,
    check: bool = True,
) -> Result:
    """Run everything that is not cached, up to and with the stage `until`.

    `config` is a YAML file or a mapping, and `overrides` are `key=value` texts. `train` and `eval` take a
    `datasets.Dataset`, a DataFrame, any rows or a path, in place of `data.train` and `data.eval`. A failure raises a
    `TunecastError`, or with `check=False` returns a result whose `ok` is false.
    """
    return _checked(execute(config, _with_rows(overrides, train, eval), Request(redo=redo, until=until)), check)


def export(
    config: ConfigSource,
    overrides: Overrides = (),
    *,
    until: str | None = None,
    redo: str | None = None,
    check: bool = True,
) -> Result:
    """As `run`, but it never trains. `config` may also be the id of an adapter in the store."""
    return _checked(execute(config, overrides, Request(may_train=False, redo=redo, until=until)), check)


def plan(config: ConfigSource, overrides: Overrides = ()) -> Result:
    """Say which stages would run, and why. Nothing is run or downloaded."""
    return _checked(foresee(config, overrides), True)


def preview(
    config: ConfigSource, overrides: Overrides = (), *, rows: int | None = 3, train: Rows | None = None
) -> Preview:
    """The first `rows` rows as the model sees them, or all with None."""
    if not isinstance(rows, int | None):
        raise InputError(f"rows is a number, or None for all, not {rows!r}.")
    return show_rows(config, _with_rows(overrides, train, None), rows)


def verify(file: Location, *, against: Location | None = None) -> Result:
    """Check any GGUF, alone or against a model folder or hub id. Failed checks make `ok` false and do not raise."""
    return verify_file(Path(file).expanduser(), None if against is None else os.fspath(against))


def repair(file: Location, *, tokenizer: Location, output: Location) -> Result:
    """Copy a GGUF with its tokenizer, template and stop tokens rewritten from a model, and verify the copy."""
    return _checked(repair_file(Path(file).expanduser(), os.fspath(tokenizer), Path(output).expanduser()), True)


def chat(config: ConfigSource, message: str, overrides: Overrides = (), *, quant: str | None = None) -> str:
    """The published file's greedy answer to one message."""
    with open_chat(config, overrides, quant) as talk:
        return "".join(talk.say(message))


def compare(results: Mapping[str, Result]) -> page.Html:
    """Several runs side by side, as HTML that a notebook shows inline."""
    return page.comparison(results)


def _with_rows(overrides: Overrides, train: Rows | None, held_out: Rows | None) -> list[str]:
    if isinstance(overrides, str):
        raise InputError('overrides is a list of texts, as in ["train.rank=32"].')
    given = {"data.train": train, "data.eval": held_out}
    named = {
        key: rows if isinstance(rows, str | os.PathLike) else tables.keep(rows, Store())
        for key, rows in given.items()
        if rows is not None
    }
    return [*overrides, *(f"{key}={file}" for key, file in named.items())]


def _checked(result: Result, check: bool) -> Result:
    if check and not result.ok:
        raise (InputError if result.exit_status == 2 else CheckError if result.failures else StageError)(result.error)
    return result
