"""The start of a GGUF file: its metadata, and where its tensors lie.

The `gguf` package's reader takes seconds on a vocabulary, and trusts the counts in a file.
"""

import mmap
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...errors import CheckpointError
from ..fields import Fields

# Each is several times what the largest models need.
MAX_HEADER_BYTES = 2**27
_MAX_ENTRIES = 2**16
_MAX_ITEMS = 2**22  # in all the arrays together
_MAX_NAME = 256

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING = 8
_ARRAY = 9
_LENGTH = struct.Struct("<Q")


class Entry(NamedTuple):
    """A tensor, as the header lists it."""

    name: str
    shape: tuple[int, ...]  # outermost first, which is the reverse of the file's order
    type: int
    offset: int  # from the start of the data


class _Array(NamedTuple):
    type: int
    length: int
    position: int


@dataclass(frozen=True, eq=False)
class Header:
    """Arrays stay in the file until they are asked for, since a vocabulary's are large."""

    path: Path
    fields: Fields  # the metadata, less its arrays
    arrays: Mapping[str, _Array]
    entries: tuple[Entry, ...]
    data: range  # the file's bytes that hold tensors

    def array(self, key: str, kind: type, length: int | None = None) -> list[Any]:
        """An array of `str`, `int`, `float` or `bool`, which must have that `length` if one is given."""
        if key not in self.arrays:
            raise self.fields.error(key, "is missing, or is not an array")
        array = self.arrays[key]
        if length is not None and array.length != length:
            raise self.fields.error(key, f"has {array.length} entries instead of {length}")
        if (array.type == _STRING) != (kind is str) or (kind is int and _NUMBERS[array.type] in "fd"):
            raise self.fields.error(key, f"is not an array of {kind.__name__}")
        with _reading(self.path) as reader:
            reader.position = array.position
            return reader.items(array)


def read_header(path: Path) -> Header:
    """The header of one file. It is remembered, since start-up asks for it many times."""
    try:
        status = path.stat()
    except OSError as error:
        raise CheckpointError(f"{path}: {error.strerror}") from None
    if not path.is_file() or not status.st_size:
        raise CheckpointError(f"{path}: not a GGUF file")
    return _read_header(path, (status.st_ino, status.st_size, status.st_ctime_ns))


@lru_cache(maxsize=32)
def _read_header(path: Path, version: object) -> Header:
    with _reading(path) as reader:
        return reader.header()


@contextmanager
def _reading(path: Path) -> Iterator["_Reader"]:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            yield _Reader(path, data)
    except OSError as error:
        raise CheckpointError(f"{path}: {error.strerror}") from None


class _Reader:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self.position = 0
        self._path = path
        self._data = data
        self._items_left = _MAX_ITEMS
        self._place = "the header"  # in errors

    def header(self) -> Header:
        if self._data[:4] != b"GGUF":
            raise CheckpointError(f"{self._path}: not a GGUF file")
        self.position = 4
        if (version := self._number("I")) not in (2, 3):
            found = "big-endian" if version >> 24 else f"of version {version}"
            raise self._error(f"is {found}; supported: GGUF 2 and 3, little-endian")
        tensors = self._count("tensors", _MAX_ENTRIES)
        values: dict[str, Any] = {}
        for _ in range(self._count("keys", _MAX_ENTRIES)):
            if (key := self._name("key")) in values:
                raise self._error("is there twice")
            values[key] = self._value()
        entries = tuple(self._entry() for _ in range(tensors))

        arrays = {key: value for key, value in values.items() if isinstance(value, _Array)}
        fields = Fields(self._path, {key: value for key, value in values.items() if key not in arrays})
        start = self.position + -self.position % fields.count("general.alignment", 32)
        return Header(self._path, fields, arrays, entries, range(start, len(self._data)))

    def items(self, array: _Array) -> list[Any]:
        if array.type != _STRING:
            dtype = np.dtype(f"<{_NUMBERS[array.type]}")
            return list(np.frombuffer(self._take(array.length * dtype.itemsize), dtype).tolist())
        data, position = self._data, self.position
        strings = []
        for _ in range(array.length):  # `header` has checked these lengths
            start = position + 8
            position = start + _LENGTH.unpack_from(data, position)[0]
            strings.append(data[start:position].decode(errors="replace"))
        return strings

    def _value(self) -> Any:
        kind = self._number("I")
        if kind == _STRING:
            return self._take(self._number("Q")).decode(errors="replace")
        if kind == _ARRAY:
            return self._array()
        value = self._number(self._format(kind))
        # The shortest decimal is the one that the original config had, such as 1e-5.
        return float(str(np.float32(value))) if _NUMBERS[kind] == "f" else value

    def _array(self) -> _Array:
        array = _Array(self._number("I"), self._count("entries", self._items_left), self.position)
        self._items_left -= array.length
        if array.type != _STRING:
            self._skip(array.length * struct.calcsize(f"<{self._format(array.type)}"))
            return array
        data, position, length_at = self._data, self.position, _LENGTH.unpack_from
        try:
            for _ in range(array.length):
                position += 8 + length_at(data, position)[0]
        except (struct.error, OverflowError):
            position = len(data) + 1
        self._skip(position - self.position)
        return array

    def _entry(self) -> Entry:
        name = self._name("tensor")
        if not 0 < (dimensions := self._number("I")) <= 4:
            raise self._error(f"has {dimensions} dimensions")
        sizes = [self._number("Q") for _ in range(dimensions)]
        if not all(sizes):
            raise self._error("is empty")
        return Entry(name, tuple(reversed(sizes)), self._number("I"), self._number("Q"))

    def _name(self, kind: str) -> str:
        self._place = f"the name of a {kind}"
        name = self._take(self._count("bytes", _MAX_NAME)).decode(errors="replace")
        if not name.isprintable():
            raise self._error(f"is {name!r}")
        self._place = f"{kind} {name}"
        return name

    def _format(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise self._error(f"holds values of an unknown type, {kind}")
        return _NUMBERS[kind]

    def _count(self, things: str, limit: int) -> int:
        if (count := int(self._number("Q"))) > limit:
            raise self._error(f"claims {count} {things}, over the limit of {limit}")
        return count

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._take(struct.calcsize(f"<{code}")))[0]

    def _take(self, size: int) -> bytes:
        self._skip(size)
        return self._data[self.position - size : self.position]

    def _skip(self, size: int) -> None:
        self.position += size
        if self.position > len(self._data):
            raise self._error("runs past the end of the file, which is cut short or damaged")
        if self.position > MAX_HEADER_BYTES:
            raise self._error(f"runs past the {MAX_HEADER_BYTES >> 20} MB that a header may take")

    def _error(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self._path}: {self._place} {problem}")
