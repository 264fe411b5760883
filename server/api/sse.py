"""Server-sent events."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from typing import Any

import msgspec
from aiohttp import web

from .errors import ApiError, as_api_error

_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_encode = msgspec.json.Encoder().encode

DONE = b"data: [DONE]\n\n"


def event(payload: Any) -> bytes:
    return b"data: %b\n\n" % _encode(payload)


def _error_event(error: ApiError) -> bytes:
    return event(error.body())


async def respond(
    request: web.Request, events: AsyncGenerator[bytes], error_event: Callable[[ApiError], bytes] = _error_event
) -> web.StreamResponse:
    """Nothing is sent until the first events exist, so a failure before then still gets its status."""
    async with aclosing(events):
        first = await anext(events)
        response = web.StreamResponse(headers=_HEADERS)
        with suppress(ConnectionError):  # the client has left
            await response.prepare(request)
            await response.write(first)
            try:
                async for data in events:
                    if data:
                        await response.write(data)
            except ConnectionError:
                raise
            except Exception as error:
                await response.write(error_event(as_api_error(error)))
            await response.write_eof()
    return response
