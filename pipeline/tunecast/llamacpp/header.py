"""Reads and writes a GGUF's header, and copies tensors behind it without looking at them.

The `gguf` package makes an array for each token, which takes many seconds on a large vocabulary.
"""

import dataclasses
import math
import mmap
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from tunecast.errors import CheckError, InputError

U16, U32, I32, F32, BOOL, STRING, ARRAY = 2, 4, 5, 6, 7, 8, 9
TEMPERATURE = "general.sampling.temp"
_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_SHARD = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")


class Damaged(CheckError):
    """A GGUF that is cut short, lacks a part, or has a header that makes no sense."""


@dataclass(frozen=True)
class Field:
    kind: int
    value: Any
    item_kind: int | None = None

    @classmethod
    def of(cls, value: Any) -> "Field":
        if isinstance(value, list):
            return cls(ARRAY, value, {str: STRING, int: I32, float: F32}[type(value[0])] if value else STRING)
        return cls({str: STRING, bool: BOOL, int: U32, float: F32}[type(value)], value)


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    """Innermost dimension first."""
    kind: int
    size: int
    file: Path | None = None
    """None stands for zeros."""
    start: int = 0

    @property
    def count(self) -> int:
        return math.prod(self.shape)


@dataclass
class Header:
    fields: dict[str, Field]
    tensors: list[Tensor]

    def get(self, key: str, default: Any = None) -> Any:
        return self.fields[key].value if key in self.fields else default

    def of_architecture(self, key: str) -> Any:
        return self.get(f"{self.get('general.architecture')}.{key}")

    def under(self, prefix: str) -> dict[str, Field]:
        return {key: field for key, field in self.fields.items() if key.startswith(prefix)}

    def changed(self, changes: dict[str, Any], without: tuple[str, ...] = ()) -> "Header":
        """A copy without the keys that start as `without` says. In `changes`, None removes a key."""
        fields = {key: field for key, field in self.fields.items() if not key.startswith(without)}
        for key, value in changes.items():
            if value is None:
                fields.pop(key, None)
            else:
                fields[key] = value if isinstance(value, Field) else Field.of(value)
        return Header(fields, self.tensors)

    @property
    def vocab_size(self) -> int | None:
        return next((tensor.shape[-1] for tensor in self.tensors if tensor.name == "token_embd.weight"), None)


def shards(path: Path) -> list[Path]:
    """All parts of a split file, given any one of them."""
    named = _SHARD.search(path.name)
    if not named:
        return [path]
    stem, count = path.name[: named.start()], int(named[1])
    return [path.with_name(f"{stem}-{part:05d}-of-{count:05d}.gguf") for part in range(1, count + 1)]


def read(path: Path) -> Header:
    """The header of a file, or of all the parts of a split one."""
    if not path.is_file():
        raise InputError(f"{path} is not a file.")
    if missing := [part.name for part in shards(path) if not part.is_file()]:
        raise Damaged(f"{missing[0]} is missing. Keep all parts of a split file in one folder.")
    first, *others = map(_read_one, shards(path))
    if first.get("split.count", 1) > len(others) + 1:
        raise Damaged(f"It is one of {first.get('split.count')} parts, to be named NAME-00001-of-0000N.gguf and so on.")
    tensors = [tensor for part in (first, *others) for tensor in part.tensors]
    return Header(first.changed({}, without=("split.",)).fields, tensors)


def _read_one(path: Path) -> Header:
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise InputError(f"{path} is not a GGUF file: it does not start with the letters GGUF.")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                return _Reader(data).header(path)
            except (struct.error, KeyError, OverflowError, ZeroDivisionError, TypeError) as error:
                raise Damaged("Its header is cut short or damaged. Copy or download the file again.") from error


class _Reader:
    def __init__(self, data: mmap.mmap) -> None:
        self.data, self.at = data, 4

    def take(self, form: str) -> tuple[Any, ...]:
        values = struct.unpack_from("<" + form, self.data, self.at)
        self.at += struct.calcsize("<" + form)
        return values

    def texts(self, count: int) -> list[str]:
        data, at, found, length_at = self.data, self.at, [], struct.Struct("<Q").unpack_from
        if count * 8 > len(data):
            raise struct.error
        for _ in range(count):
            end = at + 8 + length_at(data, at)[0]
            if end > len(data):
                raise struct.error
            found.append(data[at + 8 : end].decode("utf-8", "surrogateescape"))
            at = end
        self.at = at
        return found

    def field(self) -> Field:
        (kind,) = self.take("I")
        if kind != ARRAY:
            return Field(kind, self.texts(1)[0] if kind == STRING else self.take(_CODES[kind])[0])
        item, count = self.take("IQ")
        return Field(kind, self.texts(count) if item == STRING else list(self.take(f"{count}{_CODES[item]}")), item)

    def header(self, path: Path) -> Header:
        from gguf.constants import GGML_QUANT_SIZES

        version, tensor_count, field_count = self.take("IQQ")
        if version not in (2, 3):
            raise InputError(f"{path} has GGUF version {version}. Tunecast reads little-endian versions 2 and 3.")
        header = Header({self.texts(1)[0]: self.field() for _ in range(field_count)}, [])
        listed: list[tuple[Any, ...]] = [
            (self.texts(1)[0], self.take(f"{self.take('I')[0]}Q"), *self.take("IQ")) for _ in range(tensor_count)
        ]
        base = self.at + -self.at % header.get("general.alignment", 32)
        starts = sorted([offset for *_, offset in listed] + [len(self.data) - base])
        for name, shape, kind, offset in listed:
            if kind in GGML_QUANT_SIZES:
                block, block_bytes = GGML_QUANT_SIZES[kind]
                size = math.prod(shape) // block * block_bytes
            else:  # a type newer than the gguf package
                size = next((start for start in starts if start > offset), offset + 1) - offset
            header.tensors.append(Tensor(name, shape, kind, size, path, base + offset))
        needed = max((tensor.start + tensor.size for tensor in header.tensors), default=0)
        if needed > len(self.data):
            raise Damaged(
                f"{path.name} is cut short: it has {len(self.data):,} of {needed:,} bytes. Copy or download it again."
            )
        return header


def write(header: Header, path: Path) -> None:
    alignment = header.get("general.alignment", 32)
    with path.open("wb") as out:
        out.write(b"GGUF" + struct.pack("<IQQ", 3, len(header.tensors), len(header.fields)))
        for key, field in header.fields.items():
            out.write(_texts([key]) + _encode(field))
        offset = 0
        for tensor in header.tensors:
            rank = len(tensor.shape)
            out.write(_texts([tensor.name]) + struct.pack(f"<I{rank}QIQ", rank, *tensor.shape, tensor.kind, offset))
            offset += tensor.size + -tensor.size % alignment
        for tensor in header.tensors:
            out.write(bytes(-out.tell() % alignment))
            _copy(tensor, out)
        out.write(bytes(-out.tell() % alignment))
        out.truncate()


def write_split(header: Header, path: Path, max_bytes: int) -> list[Path]:
    """Write the parts that llama.cpp loads as one model, each with up to `max_bytes` of tensors."""
    groups: list[list[Tensor]] = [[]]
    for tensor in header.tensors:
        if groups[-1] and sum(each.size for each in groups[-1]) + tensor.size > max_bytes:
            groups.append([])
        groups[-1].append(tensor)
    paths = shards(path.with_name(f"{path.stem}-00001-of-{len(groups):05d}.gguf"))
    for number, (group, part) in enumerate(zip(groups, paths, strict=True)):
        counts = {"split.no": Field(U16, number), "split.count": Field(U16, len(groups))}
        counts["split.tensors.count"] = Field(I32, len(header.tensors))
        fields = header.fields if number == 0 else header.under("general.alignment")
        write(dataclasses.replace(header, fields={**fields, **counts}, tensors=group), part)
    return paths


def _texts(texts: Sequence[str]) -> bytes:
    encoded = (text.encode("utf-8", "surrogateescape") for text in texts)
    return b"".join(len(data).to_bytes(8, "little") + data for data in encoded)


def _encode(field: Field) -> bytes:
    kind, values = (field.kind, [field.value]) if field.item_kind is None else (field.item_kind, field.value)
    opening = struct.pack("<I", kind) if field.item_kind is None else struct.pack("<IIQ", ARRAY, kind, len(values))
    return opening + (_texts(values) if kind == STRING else struct.pack(f"<{len(values)}{_CODES[kind]}", *values))


def _copy(tensor: Tensor, out: BinaryIO) -> None:
    if tensor.file is None:
        out.seek(tensor.size, 1)
        return
    with tensor.file.open("rb") as source:
        source.seek(tensor.start)
        for done in range(0, tensor.size, 1 << 22):
            out.write(source.read(min(1 << 22, tensor.size - done)))
