"""Receives bodies. However many clients send at once, the memory that their bodies take is bounded."""

import asyncio
import time
import zlib
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from aiohttp import web
from aiohttp.http import HttpProcessingError

from ...sampling import InvalidParameterError
from ..budget import Budget, Claim
from ..service.pools import LONG_BYTES
from .errors import ApiError

_MIB = 2**20
UNCOUNTED_BYTES = 64 * 1024  # a body this short never waits; a connection's buffers hold as much anyway
UNCOUNTED_KEPT_BYTES = 256 * 1024
MIN_BYTES_PER_SECOND = 256 * 1024  # from a client that holds room for which others wait
_PACE_SECONDS = 1.0
_INFLATED_AT_ONCE = 64 * 1024


class Budgets(NamedTuple):
    raw: Budget  # until a body is decoded
    decoded: Budget  # from then until its request has been prepared


@dataclass
class _Upload:
    scope: ExitStack
    data: bytearray = field(default_factory=bytearray)
    claim: Claim | None = None  # once it is known to be long enough to count

    @property
    def is_waiting(self) -> bool:
        return self.claim is not None and not self.claim.granted.is_set()


class Intake:
    """The memory budgets for bodies. Long bodies have their own, apart from medium ones, which are done far sooner."""

    def __init__(self, max_body_bytes: int, timeout: float, max_kept_bytes: int | None = None) -> None:
        self._max_body_bytes = max_body_bytes
        self._timeout = timeout
        scale = max(max_body_bytes, 8 * _MIB)
        self.medium = Budgets(Budget(16 * _MIB), Budget(32 * _MIB))
        self.long = Budgets(Budget(4 * scale), Budget(8 * scale))
        self.kept = Budget(max_kept_bytes or 8 * scale)

    @asynccontextmanager
    async def receive(self, request: web.Request) -> AsyncIterator[bytes | bytearray]:
        """The whole body, inflated."""
        self._check_size(request.content_length or 0)
        length = None if "Content-Encoding" in request.headers else request.content_length
        if length is not None and length <= UNCOUNTED_BYTES and request.content.is_eof():
            yield request.content.read_nowait()  # most bodies arrive with their headers
            return
        size = length or self._max_body_bytes
        budget = self._budgets_for(size).raw
        with ExitStack() as scope:
            upload = _Upload(scope)
            reading = asyncio.create_task(self._read(request, upload, budget, size))
            try:
                await self._supervise(reading, upload, budget)
                if upload.claim is not None:
                    budget.shrink(upload.claim, len(upload.data))
                yield upload.data
            finally:
                reading.cancel()
                upload.data = bytearray()  # the task's error may keep `upload` alive

    async def hold_decoded(self, scope: ExitStack, length: int, size: int) -> None:
        """Wait for `size` bytes in which to decode and prepare a body of `length`."""
        if length > UNCOUNTED_BYTES:
            claim = scope.enter_context(self._budgets_for(length).decoded.claim(size))
            try:
                await asyncio.wait_for(claim.granted.wait(), self._timeout)
            except asyncio.TimeoutError:
                raise _no_room() from None

    def hold_kept(self, scope: ExitStack, size: int) -> None:
        """Count what a prepared request keeps until its reply is sent. That can take minutes, so it does not wait."""
        if size > UNCOUNTED_KEPT_BYTES and not scope.enter_context(self.kept.claim(size)).granted.is_set():
            raise _no_room()

    async def _read(self, request: web.Request, upload: _Upload, budget: Budget, size: int) -> None:
        """Read and inflate a body, pausing for room once it is long enough to count.

        Room for all of it is claimed at once, since bodies that each had a part could wait for each other.
        """
        inflater = _Inflater(request.headers.get("Content-Encoding", "").lower())
        try:
            while chunk := await request.content.readany():
                self._check_size(request.content.total_bytes)
                for piece in inflater.pieces(chunk):
                    self._check_size(len(upload.data) + len(piece))
                    upload.data += piece
                    if len(upload.data) > UNCOUNTED_BYTES:
                        upload.claim = upload.claim or upload.scope.enter_context(budget.claim(size))
                        await upload.claim.granted.wait()
                        await asyncio.sleep(0)
            inflater.finish()
        except ConnectionError:
            raise ApiError(499, "the client left before its body had arrived") from None
        except (web.RequestPayloadError, HttpProcessingError, zlib.error):
            raise InvalidParameterError(None, "the body is not encoded as its headers say") from None

    async def _supervise(self, reading: "asyncio.Task[None]", upload: _Upload, budget: Budget) -> None:
        """Wait for a body. Give up if it takes too long, or arrives slowly while others wait for its room."""
        deadline = time.monotonic() + self._timeout
        while not reading.done():
            if (left := deadline - time.monotonic()) <= 0:
                raise _no_room() if upload.is_waiting else ApiError(408, "the body did not arrive in time")
            had_room = upload.claim is not None and not upload.is_waiting
            due = len(upload.data) + MIN_BYTES_PER_SECOND * _PACE_SECONDS
            await asyncio.wait([reading], timeout=min(left, _PACE_SECONDS))
            if had_room and budget.waiting and not reading.done() and len(upload.data) < due:
                raise _no_room()
        reading.result()

    def _budgets_for(self, length: int) -> Budgets:
        return self.long if length > LONG_BYTES else self.medium

    def _check_size(self, size: int) -> None:
        if size > self._max_body_bytes:
            raise ApiError(413, f"the body exceeds the limit of {self._max_body_bytes} bytes")


class _Inflater:
    """Decompresses a body. aiohttp's own would run before the API key is checked, and go on after a refusal."""

    def __init__(self, encoding: str) -> None:
        if encoding in ("br", "zstd"):
            raise ApiError(415, f"a body cannot be compressed with {encoding!r}; use gzip or deflate")
        self._encoding = encoding
        self._stream: zlib._Decompress | None = None

    def pieces(self, chunk: bytes) -> Iterator[bytes]:
        if self._encoding not in ("gzip", "deflate"):
            yield chunk
            return
        if self._stream is None:
            is_bare = self._encoding == "deflate" and chunk[0] & 0xF != zlib.DEFLATED  # as some clients send it
            self._stream = zlib.decompressobj(-zlib.MAX_WBITS if is_bare else 32 + zlib.MAX_WBITS)
        while piece := self._stream.decompress(chunk, _INFLATED_AT_ONCE):
            yield piece
            chunk = self._stream.unconsumed_tail
        if self._stream.unused_data:
            raise zlib.error

    def finish(self) -> None:
        if self._stream is not None and not self._stream.eof:
            raise zlib.error


def _no_room() -> ApiError:
    error = ApiError(429, "too many long bodies are in flight; try again shortly", code="bodies_full")
    error.headers["Retry-After"] = "1"
    return error
