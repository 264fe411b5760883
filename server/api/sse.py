"""Server-sent events."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable
from contextlib import aclosing, asynccontextmanager, suppress
from itertools import chain
from typing import Any

import msgspec
from aiohttp import web

from ..service import Admitted
from .errors import ApiError, as_api_error
from .replies import StallGuard, paced, pieces_of
from .request_log import failure_fields
from .state import EXCHANGE, Answer

Events = AsyncGenerator[bytes, None]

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
    admitting: Awaitable[Admitted],
    events_of: Callable[[Admitted], Events],
    error_event: Callable[[ApiError], Iterable[bytes]] = _error_event,
    keep_alive: Callable[[], bytes] = lambda: COMMENT,
) -> Answer:
    """Wait for a request to be admitted, and give the sending of its events.

    `keep_alive` fills any silence in either. A failure before anything is sent still gets its status.
    """
    stream = _Stream(request, error_event, keep_alive)
    async with stream.attended():
        return stream.send(events_of(await admitting))
    return stream.ended()


class _Stream:
    """A response that two tasks write to. Its headers go with the first write, even an empty one."""

    _guard: StallGuard

    def __init__(
        self, request: web.Request, error_event: Callable[[ApiError], Iterable[bytes]], keep_alive: Callable[[], bytes]
    ) -> None:
        self._response = web.StreamResponse(headers=_HEADERS)
        self._has_begun = False
        self._request = request
        self._error_event = error_event
        self._keep_alive = keep_alive
        self._writing = asyncio.Lock()
        self._written_at = time.monotonic()
        self._is_between_events = True

    async def send(self, events: Events) -> web.StreamResponse:
        async with aclosing(events), self.attended():
            async for data in events:
                await self._write(data)
        return self._response

    async def ended(self) -> web.StreamResponse:
        return self._response

    @asynccontextmanager
    async def attended(self) -> AsyncIterator[None]:
        """Fill the scope's silences. Once the headers have gone, its failure becomes an event, and is not raised."""
        with StallGuard(self._request) as self._guard:
            filling = asyncio.create_task(self._fill_silences())
            try:
                yield
            except Exception as raised:
                filling.cancel()
                if not self._has_begun:
                    raise
                if not isinstance(raised, ConnectionError):  # or the client has left
                    error = as_api_error(raised, EXCHANGE.get().field_names)
                    EXCHANGE.get().outcome |= {"error": error.status, **failure_fields(error)}
                    with suppress(ConnectionError):
                        async for data in paced(self._error_event(error)):
                            await self._write(data)
            finally:
                filling.cancel()

    async def _write(self, data: bytes) -> None:
        async with self._writing:
            if not self._has_begun:
                self._has_begun = True
                await self._response.prepare(self._request)
            if data:
                self._is_between_events = data.endswith(b"\n\n")
                await self._guard.write(self._response, data)
                self._written_at = time.monotonic()

    async def _fill_silences(self) -> None:
        with suppress(ConnectionError):
            while True:
                left = self._written_at + MAX_SILENCE - time.monotonic()
                if left <= 0 and self._is_between_events and not self._writing.locked():
                    await self._write(self._keep_alive())
                await asyncio.sleep(left if left > 0 else MAX_SILENCE)
