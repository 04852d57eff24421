"""What every reader shares: the form of a row, and the limits on its size."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

from tunecast.errors import InputError

Row = tuple[int, Any]
"""A line number, and what stands there."""
IsHeader = Callable[[Sequence[str]], bool]
"""Tells a table's column names from a title above them."""

MAX_ROW_CHARACTERS = 1_000_000
SHEET_ROWS = 2**20
"""A spreadsheet's rows, and so the most blank lines that one can save after its last."""
BLANK = " \t\r\n,;|"
_NOT_UTF8 = re.compile("[\udc80-\udcff]")


def pieces(text: IO[str]) -> Iterator[str]:
    """The lines, of which one that is over the limit comes in parts."""
    blank = 0
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        blank = 0 if line.strip(BLANK) else blank + 1 + len(line) // 1000
        if blank > SHEET_ROWS:
            raise InputError(f"line {number}: over {SHEET_ROWS:,} lines in a row are blank, which is the limit.")
        yield require_utf8(line, number)


def limited_lines(text: IO[str]) -> Iterator[str]:
    for number, line in enumerate(pieces(text), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_large(number)
        yield line


def require_utf8(text: str, line: int) -> str:
    """Files are decoded with `surrogateescape`, so that a stray byte can be found by its line."""
    if not text.isascii() and (stray := _NOT_UTF8.search(text)):
        raise not_utf8(line + text.count("\n", 0, stray.start()))
    return text


def not_utf8(line: int) -> InputError:
    return InputError(f'line {line}: this is not UTF-8 text. Save the file as UTF-8 (in Excel, "CSV UTF-8").')


def too_large(line: int) -> InputError:
    return InputError(f"line {line}: the row is over {MAX_ROW_CHARACTERS:,} characters, the limit for one row.")
