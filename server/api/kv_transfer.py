"""POST /kv_transfer: a peer fetches KV that is on offer. Its signature stands in for an API key."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from aiohttp import web

from ..engine.prefix import EvictedError
from ..transfer.wire import MAX_ORDER_BYTES, PATH, Order, TransferError
from .errors import ApiError
from .state import EXCHANGE, STATE

__all__ = ["PATH", "kv_transfer"]

_WRITTEN_AT_ONCE = 2**18  # the socket's buffer copies what it cannot send


async def kv_transfer(http: web.Request) -> web.StreamResponse:
    state = http.app[STATE]
    if state.transfer is None:
        raise ApiError(503, "the model is still loading", code="loading")
    if "Content-Encoding" in http.headers or not 0 < (http.content_length or 0) <= MAX_ORDER_BYTES:
        raise ApiError(413, f"an order has a Content-Length of up to {MAX_ORDER_BYTES} bytes, and no encoding")
    response = web.StreamResponse(headers={"Content-Type": "application/octet-stream"})
    try:
        async with state.intake.receive(http) as data:
            order = state.transfer.signer.open(bytes(data), Order)
        if not order.pieces:
            state.transfer.offers.drop(order)
            return web.Response()
        with state.transfer.offers.answer(order) as chunks:
            await response.prepare(http)
            await asyncio.wait_for(_send(response, chunks), state.transfer.seconds)
    except TransferError as error:
        raise ApiError(410 if error.reason == "expired" else 403, str(error), code=error.reason) from None
    except (EvictedError, asyncio.TimeoutError, ConnectionError) as error:
        EXCHANGE.get().outcome["broke_off"] = type(error).__name__
        if http.transport is not None:
            http.transport.abort()
    return response


async def _send(response: web.StreamResponse, chunks: AsyncGenerator[bytes | memoryview, None]) -> None:
    async with aclosing(chunks):
        async for chunk in chunks:
            for start in range(0, len(chunk), _WRITTEN_AT_ONCE):
                await response.write(chunk[start : start + _WRITTEN_AT_ONCE])
                await asyncio.sleep(0)
