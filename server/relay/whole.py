"""Relays a reply that is not a stream. It is held until it is whole, so that after a break it can start over."""

from contextlib import suppress
from functools import partial

import aiohttp
from aiohttp import web

from ..api.replies import StallGuard
from .call import Call
from .upstream import BrokenError, Upstream, chunks_of

MAX_HELD_BYTES = 16 * 2**20  # a longer reply is passed on as it comes


async def relay_whole(http: web.Request, upstream: Upstream, call: Call) -> web.StreamResponse:
    return await upstream.ask(call, partial(_read, http))


async def _read(http: web.Request, answer: aiohttp.ClientResponse) -> web.StreamResponse:
    headers = {"Content-Type": answer.headers.get("Content-Type", "application/json")}
    held = bytearray()
    chunks = chunks_of(answer)
    async for chunk in chunks:
        held += chunk
        if len(held) > MAX_HELD_BYTES:
            break
    else:
        return web.Response(body=held, headers=headers)
    response = web.StreamResponse(headers=headers)
    with suppress(ConnectionError), StallGuard(http) as guard:
        await response.prepare(http)
        await guard.write(response, bytes(held))
        del held
        try:
            async for chunk in chunks:
                await guard.write(response, chunk)
        except BrokenError:
            if http.transport is not None:  # so that the client does not take a part for the whole
                http.transport.abort()
    return response
