"""Server-sent events."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from typing import Any

import msgspec
from aiohttp import web

from .errors import ApiError, as_api_error
from .state import EXCHANGE, STATE

_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_encode = msgspec.json.Encoder().encode

DONE = b"data: [DONE]\n\n"


def event(payload: Any) -> bytes:
    return b"data: %b\n\n" % _encode(payload)


def named_event(payload: dict[str, Any]) -> bytes:
    return b"event: %b\n%b" % (payload["type"].encode(), event(payload))


def _error_event(error: ApiError) -> bytes:
    return event(error.body())


async def respond(
    request: web.Request, events: AsyncGenerator[bytes, None], error_event: Callable[[ApiError], bytes] = _error_event
) -> web.StreamResponse:
    """Nothing is sent until the first events exist, so a failure before then still gets its status."""
    async with aclosing(events):
        first = await anext(events)
        response = web.StreamResponse(headers=_HEADERS)
        with suppress(ConnectionError), _StallGuard(request) as guard:
            await response.prepare(request)
            await guard.write(response, first)
            try:
                async for data in events:
                    if data:
                        await guard.write(response, data)
            except ConnectionError:  # the client has left
                raise
            except Exception as raised:
                error = as_api_error(raised)
                EXCHANGE.get().outcome += f" error={error.status}"
                await guard.write(response, error_event(error))
    return response


class _StallGuard:
    """Drops a client that leaves one write unread for too long. One timer serves the whole stream."""

    def __init__(self, request: web.Request) -> None:
        self._request, self._patience = request, request.app[STATE].settings.client_timeout
        self._loop = asyncio.get_running_loop()
        self._writing_since: float | None = None

    def __enter__(self) -> "_StallGuard":
        self._check()
        return self

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()

    async def write(self, response: web.StreamResponse, data: bytes) -> None:
        self._writing_since = self._loop.time()
        await response.write(data)
        self._writing_since = None

    def _check(self) -> None:
        waited = 0 if self._writing_since is None else self._loop.time() - self._writing_since
        if waited < self._patience:
            self._timer = self._loop.call_later(max(self._patience - waited, 0.01), self._check)
        elif self._request.transport is not None:
            self._request.transport.abort()
