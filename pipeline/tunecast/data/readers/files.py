"""Opens a data file, and hands it to the reader for its kind."""

import contextlib
import io
import itertools
import json
import re
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

from tunecast.data.readers import json_rows, sheets
from tunecast.data.readers.lines import MAX_ROW_CHARACTERS, IsHeader, Row, limited_lines, too_large
from tunecast.errors import InputError
from tunecast.sources.tables import DataFile, with_label_names, without_nulls

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zip": "zip", ".zst": "zstd"}


def read(source: DataFile, is_header: IsHeader) -> Iterator[Row]:
    kind = next((ending for ending in re.findall(r"\.\w+", source.ending) if ending not in COMPRESSIONS), "")
    try:
        with _open(source) as (raw, inner_kind):
            kind = kind or inner_kind
            if kind == ".parquet":
                yield from _parquet(raw)
            elif kind == ".xlsx":
                yield from sheets.workbook(raw, source.sheet, is_header)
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


def _plain_text(text: IO[str], is_header: IsHeader) -> Iterator[Row]:
    """Excel saves a tab-separated table as .txt."""
    first = next(rest := limited_lines(text), "")
    lines = itertools.chain([first], rest)
    return sheets.delimited(lines, is_header) if "\t" in first and is_header(first.split("\t")) else _paragraphs(lines)


def _paragraphs(lines: Iterator[str]) -> Iterator[Row]:
    for blank, group in itertools.groupby(enumerate(lines, 1), lambda each: not each[1].strip()):
        if not blank:
            start, paragraph = next(group)
            for _, line in group:  # noqa: B031 (the first line was taken above)
                if len(paragraph := paragraph + line) > MAX_ROW_CHARACTERS:
                    raise too_large(start)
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
            raise too_large(number)
        yield number, without_nulls(with_label_names(row, labels))


_TEXT_READERS = {
    **dict.fromkeys((".csv", ".tsv"), lambda text, is_header: sheets.delimited(limited_lines(text), is_header)),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), lambda text, _: json_rows.read(text)),
    **dict.fromkeys((".txt", ".md"), _plain_text),
}
