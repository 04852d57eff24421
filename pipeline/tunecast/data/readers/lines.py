"""What every reader shares: the form of a row, and the limit on its size."""

from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

from tunecast.errors import InputError

Row = tuple[int, Any]
"""A line number, and what stands there."""
IsHeader = Callable[[Sequence[str]], bool]
"""Tells a table's column names from a title above them."""

MAX_ROW_CHARACTERS = 1_000_000


def limited_lines(text: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_large(number)
        yield line


def too_large(line: int) -> InputError:
    return InputError(f"line {line}: the row is over {MAX_ROW_CHARACTERS:,} characters, the limit for one row.")
