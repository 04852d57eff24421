"""Reads rows from files as people save them. Cells stay text, and every row knows its line."""

import contextlib
import csv
import datetime
import io
import itertools
import json
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any

from tunecast.errors import InputError
from tunecast.sources.tables import DataFile, with_label_names, without_nulls

Row = tuple[int, Any]
IsHeader = Callable[[Sequence[str]], bool]

MAX_ROW_CHARACTERS = 1_000_000
MAX_DEPTH = 32
MAX_JSON_CHARACTERS = 300_000_000
HEADER_SEARCH_ROWS = 30
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zip": "zip", ".zst": "zstd"}


class Number(float):
    """A JSON number that remembers how it was written, so that a cell of 1.10 is not trained as 1.1."""

    text: str

    def __new__(cls, text: str) -> "Number":
        number = super().__new__(cls, text)
        number.text = text
        return number


_JSON = json.JSONDecoder(parse_float=Number)


def read(source: DataFile, is_header: IsHeader) -> Iterator[Row]:
    """`is_header` tells a table's column names from a title above them."""
    kind = next((ending for ending in re.findall(r"\.\w+", source.ending) if ending not in COMPRESSIONS), "")
    try:
        with _open(source) as (raw, inner_kind):
            kind = kind or inner_kind
            if kind == ".parquet":
                yield from _parquet(raw)
            elif kind == ".xlsx":
                yield from _workbook(raw, source.sheet, is_header)
            elif kind in _TEXT_READERS:
                yield from _TEXT_READERS[kind](io.TextIOWrapper(raw, encoding="utf-8-sig"), is_header)
            else:
                raise InputError("its name must end in .jsonl, .json, .csv, .tsv, .parquet, .xlsx or .txt.")
    except UnicodeDecodeError as error:
        raise InputError(f'{source.label} is not UTF-8 text. Save it as UTF-8 (in Excel, "CSV UTF-8").') from error
    except InputError as error:
        separator = " " if str(error).startswith("line ") else ": "
        raise InputError(f"{source.label}{separator}{error}") from error
    except (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{source.label} cannot be read as {source.ending}: {error}") from error


@contextlib.contextmanager
def _open(source: DataFile) -> Iterator[tuple[Any, str]]:
    from fsspec.compression import compr

    compression = COMPRESSIONS.get("." + source.ending.rpartition(".")[2])
    with source.file.path.open("rb") as raw:
        if compression == "zip":
            archive = zipfile.ZipFile(raw)
            names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
            if len(names) != 1:
                raise InputError(f"it holds {len(names)} files. Unpack it, and name them with a glob.")
            yield archive.open(names[0]), "." + names[0].rpartition(".")[2].lower()
        elif compression not in compr:
            raise InputError(f"reading {compression} needs the package backports.zstd.")
        else:
            yield compr[compression](raw, mode="rb"), ""


def _lines(text: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise _too_large(number)
        yield line


def _too_large(line: int) -> InputError:
    return InputError(f"line {line}: the row is over {MAX_ROW_CHARACTERS:,} characters, the limit for one row.")


def _delimited(text: IO[str], is_header: IsHeader) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = _lines(text)
    opening = list(itertools.islice(lines, HEADER_SEARCH_ROWS))
    if opening and "\0" in opening[0]:
        raise UnicodeDecodeError("utf-8", b"", 0, 0, "")

    def cells(line: str, delimiter: str) -> list[str]:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])

    tried = [
        (number, delimiter, cells(line, delimiter)) for number, line in enumerate(opening) for delimiter in ",;\t|"
    ]
    if not any(any(names) for *_, names in tried):
        return
    start, delimiter, names = min(tried, key=lambda each: _header_rank(each[0], each[2], is_header))
    padded = f"{delimiter} " in opening[start]
    reader = csv.reader(
        itertools.chain(opening[start + 1 :], lines), delimiter=delimiter, strict=True, skipinitialspace=padded
    )

    def numbered() -> Iterator[tuple[int, list[str]]]:
        while True:
            line = start + reader.line_num + 2
            try:
                yield line, next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                raise InputError(
                    f"line {line}: a quoted cell does not close properly, or is over {MAX_ROW_CHARACTERS:,} "
                    f"characters ({error}). A quote inside a quoted cell is written twice."
                ) from error

    yield from _under(names, numbered())


def _header_rank(number: int, names: Sequence[str], is_header: IsHeader) -> tuple[bool, bool, int, int]:
    """The first row that has the wanted columns or, for the error message, the first that has several."""
    filled = sum(bool(name.strip()) for name in names)
    wanted = is_header(names)
    return not wanted, not wanted and filled < 2, number if filled else HEADER_SEARCH_ROWS, -filled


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


def _json(text: IO[str], is_header: IsHeader) -> Iterator[Row]:
    """JSON Lines when the first line is a whole object, and one document otherwise, whatever the file's name."""
    opening = ""
    while (line := text.readline(MAX_ROW_CHARACTERS + 1)) and not (opening := opening + line).strip():
        pass
    first, skipped = line.strip(), opening.count("\n") - line.count("\n")
    if first == "{" or first.startswith("[") or re.match(r'\{\s*"(data|rows|train|examples)"\s*:\s*\[', first):
        yield from _document(opening + text.read(MAX_JSON_CHARACTERS))
        return
    rest = iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), "")
    for number, each in enumerate(itertools.chain([line], rest), skipped + 1):
        if len(each) > MAX_ROW_CHARACTERS:
            raise _too_large(number)
        if each := each.strip().lstrip("\ufeff"):
            value, end = _value(each, 0, number)
            if each[end:].strip(" ,"):
                raise InputError(f"line {number}: more follows the JSON value. Put each row on a line of its own.")
            yield number, value


def _document(text: str) -> Iterator[Row]:
    if len(text) >= MAX_JSON_CHARACTERS:
        raise InputError(f"it is over {MAX_JSON_CHARACTERS:,} characters, the limit for one document. Use JSON Lines.")
    opened = re.match(r'\s*(\{\s*"(data|rows|train|examples)"\s*:\s*)?\[', text)
    at, line, counted, gap = opened.end() if opened else 0, 1, 0, re.compile(r"[\s,]*")
    while (at := gap.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, at), at
        if opened and text[at] == "]":
            if text[at + 1 :].strip() != ("}" if opened[1] else ""):
                raise InputError(f"line {line}: more follows the list of rows. A row is an object, in braces.")
            return
        value, at = _value(text, at, line)
        yield line, value
    if opened:
        raise InputError(f"line {line}: the list of rows does not close, so the file seems to be cut short.")


def _value(text: str, at: int, line: int) -> tuple[Any, int]:
    too_deep = f"line {line}: the row is nested over {MAX_DEPTH} levels deep, which is the limit."
    try:
        value, end = _JSON.raw_decode(text, at)
    except json.JSONDecodeError as error:
        line += text.count("\n", at, error.pos)
        raise InputError(f"line {line}: not valid JSON: {error.msg} (column {error.colno}).") from error
    except RecursionError as error:
        raise InputError(too_deep) from error
    if end - at > MAX_ROW_CHARACTERS:
        raise _too_large(line)
    if text.count("[", at, end) + text.count("{", at, end) > MAX_DEPTH and too_nested(value):
        raise InputError(too_deep)
    return value, end


def too_nested(value: Any, depth: int = 0) -> bool:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return inner is not None and (depth >= MAX_DEPTH or any(too_nested(each, depth + 1) for each in inner))


def _paragraphs(text: IO[str], is_header: IsHeader) -> Iterator[Row]:
    for blank, group in itertools.groupby(enumerate(_lines(text), 1), lambda each: not each[1].strip()):
        if not blank:
            start, paragraph = next(group)
            for _, line in group:  # noqa: B031 (the first line was taken above)
                if len(paragraph := paragraph + line) > MAX_ROW_CHARACTERS:
                    raise _too_large(start)
            yield start, {"text": paragraph.rstrip("\n")}


def _parquet(raw: IO[bytes]) -> Iterator[Row]:
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(raw)
    features = (
        json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    )
    labels = {name: kind["names"] for name, kind in features.items() if isinstance(kind, dict) and "names" in kind}
    rows = (row for batch in file.iter_batches(256) for row in batch.to_pylist())
    for number, row in enumerate(rows, 1):
        if len(str(row)) > MAX_ROW_CHARACTERS:
            raise _too_large(number)
        yield number, without_nulls(with_label_names(row, labels))


def _workbook(raw: IO[bytes], wanted: str | None, is_header: IsHeader) -> Iterator[Row]:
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
    for title in fitting or list(tables)[:1]:
        yield from _under(*tables[title])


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


_TEXT_READERS = {
    **dict.fromkeys((".csv", ".tsv"), _delimited),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), _json),
    **dict.fromkeys((".txt", ".md"), _paragraphs),
}
