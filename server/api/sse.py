"""Server-sent events."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from itertools import chain
from typing import Any

import msgspec
from aiohttp import web

from .errors import ApiError, as_api_error
from .replies import StallGuard, pieces_of, turns_of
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


class EventStream:
    """A response that two tasks write to: one its events, and one `keep_alive` in their silences.

    Its headers and its `opening` go with the first write, even an empty one.
    """

    _guard: StallGuard

    def __init__(
        self,
        request: web.Request,
        error_events: Callable[[ApiError], Iterable[bytes]],
        keep_alive: Callable[[], Iterable[bytes]],
    ) -> None:
        self.response = web.StreamResponse(headers=_HEADERS)
        self.opening = b""
        self.has_begun = False
        self._request = request
        self._error_events = error_events
        self._keep_alive = keep_alive
        self._writing = asyncio.Lock()
        self._written_at = time.monotonic()

    @asynccontextmanager
    async def attended(self) -> AsyncIterator[None]:
        """Fill the scope's silences. Once the headers have gone, its failure becomes an event, and is not raised."""
        with StallGuard(self._request) as self._guard:
            filling = asyncio.create_task(self._fill_silences())
            try:
                yield
                await self._stop(filling)
            except Exception as raised:
                await self._stop(filling)
                if not self.has_begun:
                    raise
                if not isinstance(raised, ConnectionError):  # or the client has left
                    error = as_api_error(raised, EXCHANGE.get().field_names)
                    EXCHANGE.get().outcome |= {"error": error.status, **failure_fields(error)}
                    with suppress(ConnectionError):
                        await self.write(self._error_events(error))
            finally:
                filling.cancel()

    async def write(self, pieces: Iterable[bytes]) -> None:
        """Send whole events, with nothing in between."""
        async with self._writing:
            if not self.has_begun:
                self.has_begun = True
                pieces = chain([self.opening], pieces)
                await self.response.prepare(self._request)
            for number, data in enumerate(turns_of(pieces)):  # an async generator for each token costs too much
                if number:
                    await asyncio.sleep(0)
                if data:
                    await self._guard.write(self.response, data)
                    self._written_at = time.monotonic()

    async def _stop(self, filling: "asyncio.Task[None]") -> None:
        async with self._writing:  # a keep-alive can be a long event, and must not be cut short
            filling.cancel()

    async def _fill_silences(self) -> None:
        with suppress(ConnectionError):
            while True:
                left = self._written_at + MAX_SILENCE - time.monotonic()
                if left <= 0 and not self._writing.locked():
                    await self.write(self._keep_alive())
                await asyncio.sleep(left if left > 0 else MAX_SILENCE)
