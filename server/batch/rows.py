"""A batch's output: a row for each line, in the lines' order. It is also the only record of what is done."""

import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from ...backends import StartupError
from .lines import Line


class Row(NamedTuple):
    data: bytes
    has_failed: bool


class _Written(msgspec.Struct):
    id: str
    error: dict[str, Any] | None


def error_row(line: Line) -> Row:
    return _row(line, None, line.error)


def reply_row(line: Line, status: int, body: bytes) -> Row:
    error = None
    if status != 200:  # OpenAI's readers look in the response, and vLLM's in `error`
        cause = msgspec.json.decode(body)["error"]
        error = {"code": cause.get("code") or cause["type"], "message": cause["message"], "line": line.number}
    return _row(line, {"status_code": status, "request_id": line.row_id, "body": msgspec.Raw(body)}, error)


def _row(line: Line, response: dict[str, Any] | None, error: dict[str, Any] | None) -> Row:
    row = {"id": line.row_id, "custom_id": line.custom_id, "response": response, "error": error}
    return Row(msgspec.json.encode(row) + b"\n", error is not None)


class Output:
    """Only ever added to, but for the end of a row that a crash has torn."""

    def __init__(self, path: Path) -> None:
        self.rows = 0
        self.failed = 0
        self._path = path
        with self._reporting():
            self._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        self._is_file = stat.S_ISREG(os.fstat(self._descriptor).st_mode)

    def resume(self, lines: Iterator[Line]) -> Iterator[Line] | None:
        """Check the rows that are there against their lines. Gives the lines that have no row yet, if any."""
        torn = b""
        with self._reporting():
            if self._is_file:
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                torn = self._check_rows(lines)
            line = next(lines, None)
            if torn:
                # With no whole row to go by, it must begin as ours would. A power cut can leave zeros.
                start = b'{"id":"%b"' % line.row_id.encode() if line else None
                if not self.rows and not (start and start.startswith(torn.rstrip(b"\0")[: len(start)])):
                    raise self._foreign()
                os.ftruncate(self._descriptor, os.fstat(self._descriptor).st_size - len(torn))
        return chain([line], lines) if line else None

    def write(self, row: Row) -> None:
        data = memoryview(row.data)
        with self._reporting():
            while data:
                data = data[os.write(self._descriptor, data) :]
        self.rows += 1
        self.failed += row.has_failed

    def close(self) -> None:
        try:
            if self._is_file:
                with self._reporting():
                    os.fsync(self._descriptor)
        finally:
            os.close(self._descriptor)

    def _check_rows(self, lines: Iterator[Line]) -> bytes:
        """Gives what follows the last whole row."""
        with self._path.open("rb") as file:
            for data in file:
                if not data.endswith(b"\n"):
                    return data
                line = next(lines, None)
                try:
                    row = msgspec.json.decode(data, type=_Written)
                except (msgspec.DecodeError, ValueError, RecursionError):
                    raise self._foreign() from None
                if line is None or row.id != line.row_id:
                    raise self._foreign()
                self.rows += 1
                self.failed += row.error is not None
        return b""

    def _foreign(self) -> StartupError:
        return StartupError(
            f"{self._path} is not this batch's output: its line {self.rows + 1} did not come from this input and "
            "model. It is left as it is; name another file, or remove it"
        )

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except BlockingIOError:
            raise StartupError(f"another run-batch is writing to {self._path}") from None
        except OSError as error:
            raise StartupError(f"cannot write to {self._path}: {error.strerror}") from None
