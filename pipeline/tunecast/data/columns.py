"""Column names, and the patterns such as "{question}" that map a table's columns to a conversation."""

import functools
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from tunecast.data.readers import Number
from tunecast.errors import InputError

_FIELD = r"\{([^{}\"':\n]*[^{}\"':\s][^{}\"':\n]*)\}"


class BadRow(InputError):
    """One row cannot be trained on. The message says why."""


@functools.lru_cache(maxsize=4096)
def plain(name: str) -> str:
    """A column's name, whatever its letter case and spacing."""
    return re.sub(r"[\s_-]+", " ", name.replace("\ufeff", "").strip()).casefold()


def cell(row: Mapping[str, Any], name: str) -> Any:
    found = [key for key in row if plain(key) == plain(name)]
    if len(found) > 1 and (name not in found or len({key.strip() for key in found}) < len(found)):
        raise InputError(f"more than one column is named {name}: {', '.join(map(repr, found))}. Rename the others.")
    return row[name if name in found else found[0]] if found else None


def as_text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, Number):
        return value.text
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, bool | list | dict) else str(value)


class Pattern:
    """Text with {column} fields. Other braces are literal, so a JSON answer can be typed as it is."""

    def __init__(self, setting: str, text: str) -> None:
        self.setting = setting
        doubled = "{{" in text and not re.search("[{}]", re.sub(rf"\{{\{{|\}}\}}|{_FIELD}", "", text))
        self._finder = re.compile(rf"\{{\{{|\}}\}}|{_FIELD}" if doubled else _FIELD)
        self._text = text
        self.fields = [found[1] for found in self._finder.finditer(text) if found[1]]

    def missing(self, names: Iterable[str]) -> list[str]:
        known = set(map(plain, names))
        return [name for name in self.fields if plain(name) not in known]

    def fill(self, row: Mapping[str, Any]) -> str:
        """One pass over the pattern, so that braces inside a cell are never read as a field."""
        if absent := self.missing(row):
            raise BadRow(f"it has no {absent[0]}")
        cells = {name: as_text(cell(row, name)) for name in self.fields}
        if cells and not any(text.strip() for text in cells.values()):
            raise BadRow(f"{self.fields[0]} is empty")
        return self._finder.sub(lambda found: cells[found[1]] if found[1] else found[0][0], self._text)
