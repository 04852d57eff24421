"""Rows from delimited text, and how any table finds its header."""

import collections
import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from tunecast.data.readers.lines import MAX_ROW_CHARACTERS, IsHeader, Row, not_utf8, too_large
from tunecast.errors import InputError

HEADER_SEARCH_ROWS = 30
_DATE = re.compile(r"\d+[./-]\d+[./-]\d+")
_QUOTED = re.compile(r'"(?:[^"]|"")*+("?)')


def delimited(lines: Iterator[str], is_header: IsHeader) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    opening = list(itertools.islice(lines, HEADER_SEARCH_ROWS))
    if opening and "\0" in opening[0]:
        raise not_utf8(1)

    def as_header(start: int, delimiter: str) -> tuple[int, int, str, list[str]]:
        reader = csv.reader(opening[start:], delimiter=delimiter, skipinitialspace=True)
        try:
            names = next(reader)
        except csv.Error:
            names = []
        return start, start + reader.line_num, delimiter, names

    tried = [as_header(start, delimiter) for start in range(len(opening)) for delimiter in ",;\t|"]
    if not any(any(names) for *_, names in tried):
        return
    start, end, delimiter, names = min(tried, key=lambda each: header_rank(each[0], each[3], is_header))
    padded = f"{delimiter} " in re.sub('"[^"]*"', '""', "".join(opening[start:end]))
    numbered = enumerate(itertools.chain(opening[end:], lines), end + 1)

    def records() -> Iterator[tuple[int, list[str]]]:
        for line, text in numbered:
            if not text.strip(f" \n{delimiter}"):
                continue
            if delimiter == "\t" and _has_plain_quotes(cells := text.rstrip("\n").split("\t"), len(names)):
                yield line, cells
                continue
            record = itertools.chain([text], (more for _, more in numbered))
            try:
                yield line, next(csv.reader(record, delimiter=delimiter, strict=True, skipinitialspace=padded))
            except csv.Error as error:
                raise InputError(
                    f"line {line}: a quoted cell does not close properly, or is over {MAX_ROW_CHARACTERS:,} "
                    f"characters ({error}). A quote inside a quoted cell is written twice."
                ) from error

    yield from under(names, records())


def _has_plain_quotes(cells: Sequence[str], columns: int) -> bool:
    """Many programs write tabs between cells and quote nothing, so a whole row's stray quotes are its text."""

    def is_quoting(cell: str, last: bool) -> bool:
        found = _QUOTED.fullmatch(cell)
        return bool(found and (found[1] or last))

    opened = ((cell, index == len(cells)) for index, cell in enumerate(cells, 1) if cell.startswith('"'))
    return len(cells) == columns and not all(itertools.starmap(is_quoting, opened))


def header_rank(number: int, names: Sequence[str], is_header: IsHeader) -> tuple[bool, bool, int, int]:
    """The first row that has the wanted columns or, failing that, the first that has several and no date."""
    filled = sum(bool(name.strip()) for name in names)
    wanted = is_header(names)
    title = filled < 2 or any(map(_DATE.search, names))
    return not wanted, not wanted and title, number if filled else HEADER_SEARCH_ROWS, -filled


def under(names: Sequence[str], rows: Iterable[tuple[int, Sequence[str]]]) -> Iterator[Row]:
    # A repeated name is told apart by spaces, which makes it ambiguous only if it is asked for.
    seen = collections.defaultdict[str, Iterator[int]](itertools.count)
    names = [name and name + " " * min(next(seen[name]), 99) for name in names]
    while names and not names[-1].strip():
        names = names[:-1]
    for line, cells in rows:
        if sum(map(len, cells)) > MAX_ROW_CHARACTERS:
            raise too_large(line)
        if any(cell.strip() for cell in cells[len(names) :]):
            raise InputError(
                f"line {line}: the row has {len(cells)} cells, but the header has {len(names)}. "
                "Put quotes around a cell that holds the separator."
            )
        if any(cell.strip() for cell in cells):
            yield line, dict(zip(names, itertools.chain(cells, itertools.repeat("")), strict=False))
