"""Server-sent events."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing, suppress
from itertools import chain
from typing import Any

import msgspec
from aiohttp import web

from .errors import ApiError, as_api_error
from .replies import StallGuard, paced, pieces_of
from .request_log import failure_fields
from .state import EXCHANGE

_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_encode = msgspec.json.Encoder(enc_hook=list).encode  # one delta's lazy arrays are short

DONE = b"data: [DONE]\n\n"
COMMENT = b": keep-alive\n\n"
MAX_SILENCE = 5.0  # seconds; proxies cut a stream off after some tens


def event(payload: Any) -> bytes:
    return b"data: %b\n\n" % _encode(payload)


def named_event(payload: dict[str, Any]) -> bytes:
    return b"event: %b\n%b" % (payload["type"].encode(), event(payload))


def long_named_event(payload: dict[str, Any]) -> Iterable[bytes]:
    """A named event in pieces, for one that repeats a whole reply."""
    return chain([b"event: %b\ndata: " % payload["type"].encode()], pieces_of(payload), [b"\n\n"])


def _error_event(error: ApiError) -> Iterable[bytes]:
    return [event(error.body())]


async def respond(
    request: web.Request,
    events: AsyncGenerator[bytes, None],
    error_event: Callable[[ApiError], Iterable[bytes]] = _error_event,
    keep_alive: Callable[[], bytes] = lambda: COMMENT,
) -> web.StreamResponse:
    """Stream events, and `keep_alive` through any silence. A failure before either is sent still gets its status."""
    async with aclosing(events):
        with StallGuard(request) as guard:
            stream = _Stream(request, guard)
            filling = asyncio.create_task(stream.fill_silences(keep_alive))
            try:
                async for data in events:
                    await stream.write(data)
            except Exception as raised:
                filling.cancel()
                if not stream.has_begun:
                    raise
                if not isinstance(raised, ConnectionError):  # or the client has left
                    error = as_api_error(raised, EXCHANGE.get().field_names)
                    EXCHANGE.get().outcome |= {"error": error.status, **failure_fields(error)}
                    with suppress(ConnectionError):
                        async for data in paced(error_event(error)):
                            await stream.write(data)
            finally:
                filling.cancel()
    return stream.response


class _Stream:
    """A response that two tasks write to. Its headers go with the first write, even an empty one."""

    def __init__(self, request: web.Request, guard: StallGuard) -> None:
        self.response = web.StreamResponse(headers=_HEADERS)
        self.has_begun = False
        self._request = request
        self._guard = guard
        self._writing = asyncio.Lock()
        self._written_at = time.monotonic()
        self._is_between_events = True

    async def write(self, data: bytes) -> None:
        async with self._writing:
            if not self.has_begun:
                self.has_begun = True
                await self.response.prepare(self._request)
            if data:
                self._is_between_events = data.endswith(b"\n\n")
                await self._guard.write(self.response, data)
                self._written_at = time.monotonic()

    async def fill_silences(self, keep_alive: Callable[[], bytes]) -> None:
        with suppress(ConnectionError):
            while True:
                left = self._written_at + MAX_SILENCE - time.monotonic()
                if left <= 0 and self._is_between_events and not self._writing.locked():
                    await self.write(keep_alive())
                await asyncio.sleep(left if left > 0 else MAX_SILENCE)
