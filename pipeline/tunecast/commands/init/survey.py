"""Reads all of a source once, and keeps what `init` goes by."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunecast.commands.init.columns import is_header
from tunecast.data.readers import files
from tunecast.data.shapes import as_object
from tunecast.errors import InputError
from tunecast.evaluation.audit import ROWS_IN_BRIEF
from tunecast.sources.tables import DataFile


@dataclass
class Survey:
    files: tuple[DataFile, ...]
    rows: list[dict[str, Any]] = field(default_factory=list)
    """The first of each file."""
    folders: list[Path] = field(default_factory=list)
    """Where each of those rows looks for its images."""
    count: int = 0
    longest: int = 0
    """In bytes, of which a token has at least one."""

    @classmethod
    def of(cls, sources: Sequence[DataFile]) -> "Survey":
        found = cls(tuple(sources))
        for source in sources:
            rows = (as_object(row) for _, row in files.read(source, is_header))
            for number, row in enumerate(each for each in rows if isinstance(each, dict)):
                found.count, found.longest = found.count + 1, max(found.longest, _size(row))
                if number < ROWS_IN_BRIEF // len(sources) + 1:
                    found.rows.append(row)
                    found.folders.append(source.file.path.parent)
        if not found.count:
            raise InputError(f"{sources[0].label} has no rows.")
        return found


def _size(value: Any) -> int:
    """An image that a cell holds is not text."""
    if isinstance(value, str):
        return 0 if value.startswith("data:image") else len(value.encode(errors="replace"))
    if isinstance(value, dict):
        return sum(len(str(key)) + 4 + _size(each) for key, each in value.items())
    if isinstance(value, list):
        return sum(16 + _size(each) for each in value)
    return 0 if isinstance(value, bytes) else len(json.dumps(value, default=str))
