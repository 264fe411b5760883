"""Receives bodies. However many clients send at once, the memory that their bodies take is bounded."""

import asyncio
import zlib
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from aiohttp import web
from aiohttp.http import HttpProcessingError

from ...sampling import InvalidParameterError
from ..budget import Budget
from .errors import ApiError

UNCOUNTED_BYTES = 64 * 1024  # a body this short never waits; a connection's buffers hold as much anyway
MIN_RAW_BYTES = 48 * 2**20
MIN_DECODED_BYTES = 96 * 2**20
_INFLATED_AT_ONCE = 256 * 1024


@dataclass(eq=False)
class _Upload:
    data: bytearray = field(default_factory=bytearray)
    counted: int = 0
    is_waiting: bool = False  # for room, and not for its client
    task: "asyncio.Task[None] | None" = None


class Intake:
    """A body counts against one budget until it is decoded, and then against another until its request ends."""

    def __init__(self, max_body_bytes: int, timeout: float) -> None:
        self._max_body_bytes = max_body_bytes
        self._timeout = timeout
        self.raw = Budget(max(MIN_RAW_BYTES, 6 * max_body_bytes))
        self.decoded = Budget(max(MIN_DECODED_BYTES, 12 * max_body_bytes))
        self._arriving: dict[_Upload, None] = {}  # those that are counted, oldest first

    @asynccontextmanager
    async def receive(self, request: web.Request) -> AsyncIterator[bytes | bytearray]:
        """The whole body, inflated."""
        length = request.content_length
        self._check_size(length or 0)
        is_short = length is not None and length <= UNCOUNTED_BYTES and "Content-Encoding" not in request.headers
        if is_short and request.content.is_eof():  # most bodies arrive with their headers
            yield request.content.read_nowait()
            return
        upload = _Upload()
        upload.task = task = asyncio.create_task(self._read(request, upload))
        try:
            await asyncio.wait([task], timeout=self._timeout)
            self._arriving.pop(upload, None)
            if task.cancelled() or (upload.is_waiting and not task.done()):
                raise _no_room()
            if not task.done():
                raise ApiError(408, "the body did not arrive in time")
            task.result()
            yield upload.data
        finally:
            self._drop(upload)

    @asynccontextmanager
    async def room_to_decode(self, size: int) -> AsyncIterator[None]:
        taking = asyncio.create_task(self.decoded.take(size))
        try:
            await asyncio.wait([taking], timeout=self._timeout)
            if not taking.done():
                raise _no_room()
            yield
        finally:
            if not taking.cancel():  # it has its room
                self.decoded.free(size)

    async def _read(self, request: web.Request, upload: _Upload) -> None:
        inflater = _Inflater(request.headers.get("Content-Encoding", "").lower())
        try:
            while chunk := await request.content.readany():
                self._check_size(request.content.total_bytes)
                for piece in inflater.pieces(chunk):
                    size = len(upload.data) + len(piece)
                    self._check_size(size)
                    if size > UNCOUNTED_BYTES:
                        await self._count(upload, size - upload.counted)
                        await asyncio.sleep(0)
                    upload.data += piece
            inflater.finish()
        except ConnectionError:
            raise ApiError(499, "the client left before its body had arrived") from None
        except (web.RequestPayloadError, HttpProcessingError, zlib.error):
            raise InvalidParameterError(None, "the body is not encoded as its headers say") from None

    async def _count(self, upload: _Upload, size: int) -> None:
        """Whole bodies soon give their room back, so they are waited for. Unfinished ones may never, so the oldest
        of those gives way once they hold half of it.
        """
        self._arriving[upload] = None
        while not self.raw.has_room(size):
            if 2 * sum(other.counted for other in self._arriving) > self.raw.limit:
                self._drop(next(other for other in self._arriving if other is not upload))
            else:
                upload.is_waiting = True
                await self.raw.until_freed()
        upload.is_waiting = False
        await self.raw.take(size)
        upload.counted += size

    def _drop(self, upload: _Upload) -> None:
        self._arriving.pop(upload, None)
        self.raw.free(upload.counted)
        upload.counted, upload.data = 0, bytearray()
        if upload.task is not None:
            upload.task.cancel()
            upload.task = None

    def _check_size(self, size: int) -> None:
        if size > self._max_body_bytes:
            raise ApiError(413, f"the body exceeds the limit of {self._max_body_bytes} bytes")


class _Inflater:
    """aiohttp's own would run before the API key is checked, and go on after a refusal."""

    def __init__(self, encoding: str) -> None:
        if encoding in ("br", "zstd"):
            raise ApiError(415, f"a body cannot be compressed with {encoding}; use gzip or deflate")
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
