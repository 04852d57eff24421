"""Rows from a workbook, with each cell as the spreadsheet shows it."""

import datetime
import itertools
import re
import zipfile
from collections.abc import Iterator
from typing import IO, Any

from tunecast.data.readers.lines import MAX_ROW_CHARACTERS, SHEET_ROWS, IsHeader, Row
from tunecast.data.readers.sheets import HEADER_SEARCH_ROWS, header_rank, under
from tunecast.errors import InputError

MAX_UNPACKED = 1_000_000_000
LONGEST_CELL = 4 * MAX_ROW_CHARACTERS
"""In bytes."""


def read(raw: IO[bytes], wanted: str | None, is_header: IsHeader) -> Iterator[Row]:
    import openpyxl

    _check_size(raw)
    book = openpyxl.load_workbook(raw, read_only=True, data_only=True)
    if wanted and wanted not in book.sheetnames:
        raise InputError(f"it has no sheet {wanted}. Its sheets are: {', '.join(book.sheetnames)}.")
    tables = {}
    for sheet in [book[wanted]] if wanted else book.worksheets:
        sheet.reset_dimensions()
        rows = _rows(sheet)
        if opening := list(itertools.islice(rows, HEADER_SEARCH_ROWS)):
            start, names = min(opening, key=lambda each: header_rank(each[0], each[1], is_header))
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
        yield from under(names, ((line, cells[:width]) for line, cells in body))


def _check_size(raw: IO[bytes]) -> None:
    """Before openpyxl sees it, since that holds every cell's text in memory."""
    archive = zipfile.ZipFile(raw)
    parts = [part for part in archive.infolist() if part.filename.endswith(".xml")]
    if sum(part.file_size for part in parts) > MAX_UNPACKED:
        raise InputError(f"it unpacks to over {MAX_UNPACKED:,} bytes, the limit for a workbook. Save it as CSV.")
    for part in parts:
        with archive.open(part) as xml:
            while len(piece := xml.read(LONGEST_CELL)) == LONGEST_CELL:
                if b"<" not in piece:
                    raise InputError(f"a cell is over {MAX_ROW_CHARACTERS:,} characters, the limit for one row.")


def _rows(sheet: Any) -> Iterator[tuple[int, list[str]]]:
    for line, row in enumerate(sheet.iter_rows(), 1):
        if line > SHEET_ROWS:
            raise InputError(f"the sheet {sheet.title} has over {SHEET_ROWS:,} rows, which no spreadsheet saves.")
        yield line, [_shown(cell) for cell in row]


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
        return f"{value * (100 if form[4] else 1):0{width}{',' if form[1] else ''}.{places}f}{form[4]}"
    return f"{value:.15g}" if isinstance(value, float) else str(value)
