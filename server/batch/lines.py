"""Reads a batch's input a line at a time, and finds what is wrong with each."""

import hashlib
import io
import json
import re
import sqlite3
import stat
from collections.abc import Collection, Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from ...backends import StartupError

S = TypeVar("S", bound=msgspec.Struct)

ENVELOPE_BYTES = 4096  # that a line may have beyond --max-body-bytes

_LEADING_ID = re.compile(rb'\{\s*"custom_id"\s*:\s*(?:"(?:[^"\\]|\\.)*"|-?\d+)(?=\s*[,}])')


class _Named(msgspec.Struct):
    custom_id: Annotated[str, msgspec.Meta(max_length=1024)] | int


class _Envelope(_Named):
    url: Annotated[str, msgspec.Meta(max_length=200)]
    body: msgspec.Raw
    method: Literal["POST"] = "POST"


class _Streaming(msgspec.Struct):
    stream: Any = None


class _BadLineError(Exception):
    """Its arguments are a code and a message."""


@dataclass
class Line:
    number: int
    row_id: str  # a digest of the batch's model, and of this line's text and place, by which its row is known again
    custom_id: str | int | None = None
    url: str = ""
    body: bytes = b""
    error: dict[str, Any] | None = None  # why it is no request


def read_lines(path: Path, batch: str, urls: Collection[str], max_body_bytes: int) -> Generator[Line, None, None]:
    """Each line that is not blank. `batch` holds whatever else decides the replies."""
    limit = max_body_bytes + ENVELOPE_BYTES
    # A nameless database spills to a temporary file, so any number of ids takes a few megabytes.
    with closing(sqlite3.connect("", check_same_thread=False)) as ids:
        ids.execute("CREATE TABLE seen (id TEXT PRIMARY KEY, line INTEGER) WITHOUT ROWID")
        for index, (number, data) in enumerate(_texts(path, limit)):
            digest = hashlib.blake2b(f"{batch!a} {index} ".encode() + data, digest_size=16).hexdigest()
            line = Line(number, f"batch_req_{digest}")
            try:
                if len(data) > limit:
                    raise _too_long(max_body_bytes)
                line.custom_id = _decoded(data, _Named).custom_id
                line.url, line.body = _request(data, urls, max_body_bytes)
                _check_unique(ids, line)
            except _BadLineError as error:
                code, message = error.args
                if line.custom_id is None:
                    line.custom_id = _leading_id(data)
                line.error = {"code": code, "message": f"line {number}: {message}", "line": number}
            yield line


def count_lines(path: Path, max_body_bytes: int) -> int | None:
    """None for a pipe, which can be read only once."""
    with suppress(OSError):  # reading it says what is wrong
        if stat.S_IFMT(path.stat().st_mode) not in (stat.S_IFREG, stat.S_IFDIR):
            return None
    return sum(1 for _ in _texts(path, max_body_bytes + ENVELOPE_BYTES))


def _texts(path: Path, limit: int) -> Iterator[tuple[int, bytes]]:
    """Numbered lines in UTF-8. One of over `limit` characters is cut just past that."""
    try:
        with path.open("rb") as file:
            encoding = json.detect_encoding(file.peek(4)[:4])
            with io.TextIOWrapper(file, encoding, errors="surrogateescape") as text:
                for number, line in enumerate(iter(lambda: text.readline(limit + 1), ""), 1):
                    rest = line
                    while rest and not rest.endswith("\n"):
                        rest = text.readline(2**16)
                    # Files that were joined have a byte-order mark at each joint.
                    kept = line if len(line.rstrip("\n")) > limit else line.lstrip("\ufeff").strip()
                    if kept:
                        yield number, kept.encode(errors="surrogateescape")
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError as error:
        raise StartupError(f"cannot read {path}: {error}") from None


def _decoded(data: bytes, kind: type[S]) -> S:
    try:
        return msgspec.json.decode(data, type=kind)
    except msgspec.ValidationError as error:
        raise _BadLineError("invalid_request", str(error)) from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise _BadLineError("invalid_json_line", f"it is not one JSON object in UTF-8: {error}") from None


def _leading_id(data: bytes) -> str | int | None:
    """The custom_id of a line that cannot be read whole, if it starts with one, as most do."""
    with suppress(_BadLineError):
        if match := _LEADING_ID.match(data[:ENVELOPE_BYTES]):
            return _decoded(match[0] + b"}", _Named).custom_id
    return None


def _request(data: bytes, urls: Collection[str], max_body_bytes: int) -> tuple[str, bytes]:
    envelope = _decoded(data, _Envelope)
    if envelope.url not in urls:
        raise _BadLineError("invalid_url", f"url is {envelope.url!r}, and must be one of {', '.join(urls)}")
    body = bytes(envelope.body)
    if len(body) > max_body_bytes:
        raise _too_long(max_body_bytes)
    with suppress(ValueError, msgspec.DecodeError, RecursionError):  # the route says what is wrong with such a body
        if msgspec.json.decode(body, type=_Streaming).stream is True:
            raise _BadLineError("invalid_request", "a batch cannot stream; leave stream out")
    return envelope.url, body


def _too_long(max_body_bytes: int) -> _BadLineError:
    return _BadLineError("line_too_long", f"it exceeds --max-body-bytes, which is {max_body_bytes}")


def _check_unique(ids: sqlite3.Connection, line: Line) -> None:
    key = repr(line.custom_id)
    if first := ids.execute("SELECT line FROM seen WHERE id = ?", [key]).fetchone():
        raise _BadLineError("duplicate_custom_id", f"line {first[0]} has the same custom_id")
    ids.execute("INSERT INTO seen VALUES (?, ?)", [key, line.number])
