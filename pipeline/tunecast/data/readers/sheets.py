"""Rows from tables: delimited text, and workbooks."""

import csv
import datetime
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

from tunecast.data.readers.lines import MAX_ROW_CHARACTERS, IsHeader, Row
from tunecast.errors import InputError

HEADER_SEARCH_ROWS = 30
_DATE = re.compile(r"\d+[./-]\d+[./-]\d+")
_QUOTED = re.compile(r'"(?:[^"]|"")*+("?)')


def delimited(lines: Iterator[str], is_header: IsHeader) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    opening = list(itertools.islice(lines, HEADER_SEARCH_ROWS))
    if opening and "\0" in opening[0]:
        raise UnicodeDecodeError("utf-8", b"", 0, 0, "")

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
    start, end, delimiter, names = min(tried, key=lambda each: _header_rank(each[0], each[3], is_header))
    padded = f"{delimiter} " in re.sub('"[^"]*"', '""', "".join(opening[start:end]))
    numbered = enumerate(itertools.chain(opening[end:], lines), end + 1)

    def records() -> Iterator[tuple[int, list[str]]]:
        for line, text in numbered:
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

    yield from _under(names, records())


def _has_plain_quotes(cells: Sequence[str], columns: int) -> bool:
    """Many programs write tabs between cells and quote nothing, so a whole row's stray quotes are its text."""

    def is_quoting(cell: str, last: bool) -> bool:
        found = _QUOTED.fullmatch(cell)
        return bool(found and (found[1] or last))

    opened = ((cell, index == len(cells)) for index, cell in enumerate(cells, 1) if cell.startswith('"'))
    return len(cells) == columns and not all(itertools.starmap(is_quoting, opened))


def _header_rank(number: int, names: Sequence[str], is_header: IsHeader) -> tuple[bool, bool, int, int]:
    """The first row that has the wanted columns or, failing that, the first that has several and no date."""
    filled = sum(bool(name.strip()) for name in names)
    wanted = is_header(names)
    title = filled < 2 or any(map(_DATE.search, names))
    return not wanted, not wanted and title, number if filled else HEADER_SEARCH_ROWS, -filled


def _under(names: Sequence[str], rows: Iterable[tuple[int, Sequence[str]]]) -> Iterator[Row]:
    # A repeated name is told apart by spaces, which makes it ambiguous only if it is asked for.
    names = [name + " " * list(names[:index]).count(name) for index, name in enumerate(names)]
    while names and not names[-1].strip():
        names = names[:-1]
    for line, cells in rows:
        if any(cell.strip() for cell in cells[len(names) :]):
            raise InputError(
                f"line {line}: the row has {len(cells)} cells, but the header has {len(names)}. "
                "Put quotes around a cell that holds the separator."
            )
        if any(cell.strip() for cell in cells):
            yield line, dict(zip(names, itertools.chain(cells, itertools.repeat("")), strict=False))


def workbook(raw: IO[bytes], wanted: str | None, is_header: IsHeader) -> Iterator[Row]:
    import openpyxl

    book = openpyxl.load_workbook(raw, read_only=True, data_only=True)
    if wanted and wanted not in book.sheetnames:
        raise InputError(f"it has no sheet {wanted}. Its sheets are: {', '.join(book.sheetnames)}.")
    tables = {}
    for sheet in [book[wanted]] if wanted else book.worksheets:
        sheet.reset_dimensions()
        rows = enumerate(([_shown(cell) for cell in row] for row in sheet.iter_rows()), 1)
        if opening := list(itertools.islice(rows, HEADER_SEARCH_ROWS)):
            start, names = min(opening, key=lambda each: _header_rank(each[0], each[1], is_header))
            tables[sheet.title] = names, itertools.chain(opening[start:], rows)
    fitting = [title for title, (names, _) in tables.items() if is_header(names)]
    if len(fitting) > 1:
        raise InputError(
            f"the sheets {', '.join(fitting)} all fit. Name one, as in {{path: FILE, sheet: {fitting[0]}}}."
        )
    wide = [title for title, (names, _) in tables.items() if sum(map(bool, names)) > 1]
    for title in (fitting or wide or list(tables))[:1]:
        names, body = tables[title]
        # A note beside the table, under no heading, is no part of it.
        width = max((index for index, name in enumerate(names, 1) if name.strip()), default=0)
        yield from _under(names, ((line, cells[:width]) for line, cells in body))


def _shown(cell: Any) -> str:
    """A cell as the spreadsheet shows it."""
    value = cell.value
    if value is None or isinstance(value, str):
        return (value or "").replace("_x000D_", "\r").replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    form = re.fullmatch(r"(#,##)?(0+)(?:\.(0+))?(%?)", cell.number_format) if isinstance(value, int | float) else None
    if form:
        places = len(form[3] or "")
        width = len(form[2]) + places + bool(places)
        return f"{value * (100 if form[4] else 1):0{width}{',' * bool(form[1])}.{places}f}{form[4]}"
    return f"{value:.15g}" if isinstance(value, float) else str(value)
