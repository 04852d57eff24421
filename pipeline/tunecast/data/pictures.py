"""Finds a row's images, wherever its shape keeps them, and puts their markers in its messages."""

import base64
import binascii
import itertools
import re
import unicodedata
import urllib.parse
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tunecast.data.columns import BadRow, Pattern, cell, plain
from tunecast.data.messages import parsed
from tunecast.data.readers import files
from tunecast.data.shapes import CHAT_COLUMNS, Conversation, Shapes, as_object
from tunecast.errors import InputError
from tunecast.sources.tables import DataFile
from tunecast.store.hashing import digest
from tunecast.vision.image_store import ImageStore, name_of

PLACE = "<image>"
LISTS = ("images", "image")
MOST_BYTES = 100_000_000
_PARTS = ("image", "image_url", "input_image")


def listed(row: Any) -> list[Any]:
    """The images in a row's own `images` or `image` column."""
    named = row.items() if isinstance(row, dict) else ()
    found: Any = next((value for name, value in named if value and plain(name) in LISTS), [])
    found = parsed(found, "images") if isinstance(found, str) and found.lstrip().startswith(('["', "['")) else found
    return found if isinstance(found, list) else [found]


def taken_out(row: Any, shapes: Shapes) -> tuple[Any, list[Any]]:
    """The row with `PLACE` for each image part, and its images in order."""
    if not isinstance(row := as_object(row), dict):
        return row, []
    if shapes.image:
        return row, [_mapped(row, shapes.image)]
    spare, found = [] if shapes.patterns else listed(row), []

    def part(each: Any) -> Any:
        if not (isinstance(each, dict) and each.get("type") in _PARTS):
            return each
        own = next(filter(None, map(each.get, ("image", "image_url", "path", "url"))), None)
        if not (own or spare):
            raise BadRow("it has an image part, but no image for it")
        found.append(own or spare.pop(0))
        return {"type": "text", "text": PLACE}

    def turn(each: Any) -> Any:
        parts = isinstance(each, dict) and isinstance(each.get("content"), list)
        return {**each, "content": list(map(part, each["content"]))} if parts else each

    chats = {name: turns for name, turns in row.items() if plain(name) in (*CHAT_COLUMNS, "prompt")}
    row = {name: value for name, value in row.items() if shapes.patterns or plain(name) not in LISTS}
    row |= {name: list(map(turn, turns)) for name, turns in chats.items() if isinstance(turns, list)}
    return row, found + spare


def _mapped(row: dict[str, Any], pattern: Pattern) -> Any:
    """A cell of Parquet's may hold the image itself."""
    held = cell(row, pattern.fields[0])
    return held if isinstance(held, dict | bytes) else pattern.fill(row)


def content_of(image: Any, folder: Path) -> bytes:
    if isinstance(image, dict):
        image = next(filter(None, map(image.get, ("bytes", "path", "url"))), None)
    if isinstance(image, bytes):
        return image
    if not isinstance(image, str):
        raise BadRow("an image is neither a path nor its bytes")
    if re.match("https?://", image):
        raise BadRow("its image is a web address. Download it, and name the file")
    try:
        if image.startswith("data:"):
            return base64.b64decode(image.partition(",")[2])
        path = _found(image.strip(), folder)
        if not path.is_file() or path.stat().st_size > MOST_BYTES:
            raise BadRow(f"its image {image[:200]} is " + ("over 100 MB" if path.is_file() else "not there"))
        return path.read_bytes()
    except (OSError, ValueError, RuntimeError, binascii.Error) as error:
        raise BadRow(f"its image {image[:80]} cannot be read: {error}") from error


def _found(name: str, folder: Path) -> Path:
    """Also as an address, with Windows' slashes, and with accents composed or not, as macOS changes them."""
    names = [name.removeprefix("file://"), name.replace("\\", "/")]
    names += [urllib.parse.unquote(urllib.parse.urlsplit(name).path)] if name.startswith("file:") else []
    names += [unicodedata.normalize(form, each) for each in names for form in ("NFC", "NFD")]
    paths = [folder / Path(each).expanduser() for each in dict.fromkeys(names)]
    return next(filter(Path.exists, paths), paths[0])


def reader(shapes: Shapes, image_store: ImageStore, folder: Path) -> Callable[[Any], Conversation | str]:
    """An image with no `PLACE` of its own goes before the first question."""

    def marker(image: Any) -> str:
        content = content_of(image, folder)
        try:
            return image_store.add(content)
        except InputError as error:
            raise BadRow(
                f"its image{f' {image[:200]}' if isinstance(image, str) else ''} cannot be used: {error}"
            ) from error

    def read(cells: Any) -> Conversation | str:
        row, images = taken_out(cells, shapes)
        shaped = shapes.read(row)
        if not images:
            return shaped
        asking = [] if isinstance(shaped, str) else [each for each in shaped.messages if each["role"] == "user"]
        places = sum(each["content"].count(PLACE) for each in asking)
        if not asking or places not in (0, len(images)):
            raise BadRow(f"it has {len(images)} image(s), and its questions have places for {places}")
        asking[0]["content"] = PLACE * (len(images) - places) + asking[0]["content"]
        markers = iter([marker(image) for image in images])
        for each in asking:
            each["content"] = re.sub(PLACE, lambda _: next(markers), each["content"])
        return shaped

    return read


def survey(sources: Sequence[DataFile], shapes: Shapes, most: int | None = None) -> str | None:
    """A hash of all the images that the rows name, or the first `most` of each file. None if they name none."""

    def names(source: DataFile) -> Iterator[str | None]:
        for _, row in itertools.islice(files.read(source, shapes.fits), most):
            try:
                for image in taken_out(row, shapes)[1]:
                    yield name_of(content_of(image, source.file.path.parent))
            except BadRow:
                yield None

    found = [name for source in sources for name in names(source)]
    return f"#{digest(found)}" if found else None
