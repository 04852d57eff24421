"""A user's Python file, with the user's own modules that it imports: how it is run, and what goes into a key."""

import ast
import collections
import contextlib
import functools
import io
import os
import runpy
import sys
import tokenize
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tunecast.errors import InputError
from tunecast.store.content import Content
from tunecast.store.hashing import digest


def content_of(script: Path) -> Content:
    """Its hash follows the code of all those files, and not their comments or places."""
    with _named_on_failure(script):
        return Content(digest(sorted(map(_without_comments, _files(script).values()))), script)


def load(script: Path, name: str) -> Callable[..., Any] | None:
    """As under `python FILE`, the files beside it can be imported. They are read afresh."""
    with _named_on_failure(script):
        own = _files(script)
        for loaded, module in list(sys.modules.items()):
            if loaded != "__main__" and Path(getattr(module, "__dict__", {}).get("__file__") or "") in own:
                del sys.modules[loaded]
        found, folders = _run(script)
    return _importing(folders)(found[name]) if callable(found.get(name)) else None


@contextlib.contextmanager
def _named_on_failure(script: Path) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise InputError(f"The metric's file {script} cannot be run: {type(error).__name__}: {error}") from error


@contextlib.contextmanager
def _importing(folders: Sequence[str]) -> Iterator[None]:
    """Cached bytecode goes by a file's size and second, so it would hide a quick edit."""
    before = sys.path, sys.dont_write_bytecode
    sys.path, sys.dont_write_bytecode = [*folders, *sys.path], True
    try:
        yield
    finally:
        sys.path, sys.dont_write_bytecode = before


def _run(script: Path) -> tuple[dict[str, Any], list[str]]:
    """What the file defines, and the folders that it imports from."""
    usual, modules = collections.Counter(sys.path), set(sys.modules)
    with _importing([str(script.parent)]):
        found = runpy.run_path(str(script))
        folders = list(collections.Counter(sys.path) - usual)
    # Another project in this process may have a module of the same name.
    for name in set(sys.modules) - modules:
        if any(Path(each, f"{name}.py").is_file() for each in folders):
            del sys.modules[name]
    return found, folders


@functools.cache
def _added_folders(script: Path, source: str) -> list[str]:
    return _run(script)[1] if "sys.path" in source else []


def _files(script: Path) -> dict[Path, str]:
    """The source of each. Installed libraries are left out, as their versions never key a training."""
    found = {script: _read(script)}
    named = [*_added_folders(script, found[script]), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    folders = [script.parent, *(Path(each).absolute() for each in named if not any(Path(each).glob("*.dist-info")))]
    for file in (queue := [script]):
        for module in _imported(file, found[file], folders):
            for path in (module.with_name(f"{module.name}.py"), module / "__init__.py"):
                if path.is_file() and path not in found:
                    found[path] = _read(path)
                    queue.append(path)
    return found


def _imported(file: Path, source: str, folders: Sequence[Path]) -> Iterator[Path]:
    """Every place that one of its imports may mean, without the file's ending."""
    for node in ast.walk(ast.parse(source, file)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            package, level = (node.module or "", node.level) if isinstance(node, ast.ImportFrom) else ("", 0)
            for parts in (f"{package}.{each.name}".strip(".").split(".") for each in node.names):
                roots = [file.parents[level - 1]] if level else [] if parts[0] == "tunecast" else folders
                yield from (root.joinpath(*parts[: at + 1]) for root in roots for at in range(len(parts)))


def _read(path: Path) -> str:
    with tokenize.open(path) as file:
        return file.read()


def _without_comments(source: str) -> str:
    """Cut from the text, since tokens and syntax trees differ between versions of Python."""
    lines: dict[int, str] = dict(enumerate(source.split("\n"), 1))
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        number, column = token.start
        if token.type in (tokenize.COMMENT, tokenize.NL, tokenize.NEWLINE) and number in lines:
            lines[number] = lines[number][:column].rstrip()
            if not lines[number]:
                del lines[number]
    return "\n".join(lines.values()).rstrip()
