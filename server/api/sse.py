"""Server-sent events."""

from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing, suppress
from itertools import chain
from typing import Any

import msgspec
from aiohttp import web

from .errors import ApiError, as_api_error
from .replies import StallGuard, paced, pieces_of
from .state import EXCHANGE

_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_encode = msgspec.json.Encoder(enc_hook=list).encode  # one delta's lazy arrays are short

DONE = b"data: [DONE]\n\n"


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
) -> web.StreamResponse:
    """Stream events. Nothing is sent until the first exist, so a failure before then still gets its status."""
    async with aclosing(events):
        first = await anext(events)
        response = web.StreamResponse(headers=_HEADERS)
        with suppress(ConnectionError), StallGuard(request) as guard:
            await response.prepare(request)
            await guard.write(response, first)
            try:
                async for data in events:
                    if data:
                        await guard.write(response, data)
            except ConnectionError:  # the client has left
                raise
            except Exception as raised:
                error = as_api_error(raised, EXCHANGE.get().field_names)
                EXCHANGE.get().outcome += f" error={error.status}"
                async for data in paced(error_event(error)):
                    await guard.write(response, data)
    return response
