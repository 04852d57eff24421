"""Reads documents, through MarkItDown, into passages."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tunecast.errors import InputError
from tunecast.sources.tables import MissingData
from tunecast.store.content import Content

PLAIN = (".txt", ".md", ".markdown")
SUFFIXES = (*PLAIN, ".html", ".htm", ".pdf", ".docx")
LARGEST_FILE, MOST_FILES = 100_000_000, 20_000
SHORTEST, LONGEST = 80, 1200
"""Of a passage, in characters."""
_HEADING = re.compile(r"#{1,6} +(.+)")


@dataclass(frozen=True)
class Document:
    file: Content
    name: str


class Passage(NamedTuple):
    source: str
    """Its file and its heading."""
    text: str

    def __str__(self) -> str:
        return f"{self.source}\n{self.text}"


def find(places: Sequence[Path]) -> tuple[tuple[Document, ...], list[str]]:
    """Also returns the names of the files that are of another kind."""
    found, others = list[Document](), []
    for place in places:
        if not place.exists():
            raise MissingData(f"teacher.documents names {place}, which is not there.")
        for file in sorted(place.rglob("*")) if place.is_dir() else [place]:
            name = file.relative_to(place if place.is_dir() else place.parent)
            if not file.is_file() or any(part.startswith((".", "~$")) for part in name.parts):
                continue
            if file.suffix.lower() not in SUFFIXES:
                others.append(name.as_posix())
            elif file.stat().st_size > LARGEST_FILE or len(found) == MOST_FILES:
                raise InputError(f"{file} is past the limit, of {MOST_FILES:,} documents of up to 100 MB each.")
            else:
                found.append(Document(Content.of_file(file), name.as_posix()))
    if not found:
        raise InputError(f"teacher.documents has no file that ends in {', '.join(SUFFIXES)}.")
    return tuple(found), others


def read(documents: Sequence[Document]) -> tuple[list[Passage], list[str]]:
    """Also returns what is wrong with each document that gives none."""
    import markitdown

    converter, found, problems = markitdown.MarkItDown(), [], []
    for each in documents:
        try:
            # MarkItDown guesses an encoding from a file's start, and so fails on a late accent.
            is_plain = (path := each.file.path).suffix.lower() in PLAIN
            text = path.read_text(encoding="utf-8-sig") if is_plain else converter.convert_local(path).markdown
            own = list(_split(each.name, text))
        except UnicodeDecodeError:
            problems.append(f"{each.name} is not UTF-8 text. Save it as UTF-8.")
            continue
        except (markitdown.MarkItDownException, ValueError) as error:
            problems.append(f"{each.name} cannot be read: {' '.join(str(error).split())[-200:]}")
            continue
        if len(own) > 1 and len(own[-1].text) < SHORTEST:
            own[-2:] = [own[-2]._replace(text=f"{own[-2].text}\n{own[-1].text}")]
        own = [passage for passage in own if len(passage.text) >= SHORTEST // 4]
        problems += [f"{each.name} has too little text. If it is a scan, run OCR on it first."] * (not own)
        found += own
    return found, problems


def _split(name: str, text: str) -> Iterator[Passage]:
    """At headings and between paragraphs. A section that is too short to ask about goes with the next."""
    heading, held = "", ""
    for block in re.split(r"\n\s*\n|\f", text):
        title = _HEADING.match(block := block.strip())
        lines = [block] if len(block) <= LONGEST else block.splitlines()
        for at, piece in enumerate(
            part for line in lines for part in ([line] if len(line) <= LONGEST else textwrap.wrap(line, LONGEST))
        ):
            opens = bool(title) and not at
            if len(held) >= SHORTEST and (opens or len(held) + len(piece) > LONGEST):
                yield Passage(name + heading, held)
                held = ""
            heading = f", {title[1].strip()[:100]}" if title and opens else heading
            held = f"{held}\n{piece}".strip()
    if held:
        yield Passage(name + heading, held)
