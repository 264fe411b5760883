"""JSON out. A long reply is built, encoded and sent a piece at a time, with a turn for others in between."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from contextlib import aclosing, suppress
from itertools import islice
from typing import Any

import msgspec
from aiohttp import web

from .state import EXCHANGE, STATE

CHUNK_BYTES = 64 * 1024
_PIECES_PER_TURN = 32  # a short piece can take long too, as when it unpacks logprobs to pick one field
_GAP = b"\0"  # JSON never holds this byte bare


class LazyArray:
    """Stands in a reply for `[convert(item) for item in items]`, which is built only as it is encoded."""

    def __init__(self, convert: Callable[[Any], Any], items: Iterable[Any], *, at_once: int = 16) -> None:
        self._convert = convert
        self._items = items
        self._at_once = at_once

    def __iter__(self) -> Iterator[Any]:
        return map(self._convert, self._items)

    def pieces(self) -> Iterator[bytes]:
        items = iter(self)
        opener = b"["
        while run := list(islice(items, self._at_once)):
            yield opener
            yield from _filled(*_skeleton(run, trim=1))
            opener = b","
        yield b"]" if opener == b"," else b"[]"


def lazy_ids(ids: Iterable[int]) -> LazyArray:
    return LazyArray(int, ids, at_once=4096)


def pieces_of(value: Any) -> Iterator[bytes]:
    """A value as JSON. All but its lazy arrays is encoded now, so it may change while the pieces are read."""
    return _filled(*_skeleton(value))


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    """Encode a body that is known to be short, all at once."""
    return web.Response(body=msgspec.json.encode(body), status=status, headers=headers, content_type="application/json")


async def long_json_response(http: web.Request, body: Any) -> web.StreamResponse:
    """Send a body that grows with the request, and may hold lazy arrays, a chunk at a time."""
    if leg := EXCHANGE.get().leg:
        body = {**body, **leg.reply_fields()}
    async with aclosing(paced(pieces_of(body))) as chunks:
        first = await anext(chunks)
        if len(first) < CHUNK_BYTES:
            return web.Response(body=first, content_type="application/json")
        response = web.StreamResponse(headers={"Content-Type": "application/json"})
        with suppress(ConnectionError), StallGuard(http) as guard:
            await response.prepare(http)
            await guard.write(response, first)
            async for chunk in chunks:
                await guard.write(response, chunk)
    return response


async def paced(pieces: Iterable[bytes]) -> AsyncGenerator[bytes, None]:
    """Join pieces into chunks, of which only the last is short, letting other tasks run in between."""
    chunk = b""
    for number, turn in enumerate(turns_of(pieces)):
        if number:
            await asyncio.sleep(0)
        if len(chunk := chunk + turn) >= CHUNK_BYTES:
            yield chunk
            chunk = b""
    yield chunk


def turns_of(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Join as many pieces as are a turn's work for the event loop."""
    turn: list[bytes] = []
    size = 0
    for piece in pieces:
        turn.append(piece)
        size += len(piece)
        if size >= CHUNK_BYTES or len(turn) == _PIECES_PER_TURN:
            yield b"".join(turn)
            turn = []
            size = 0
    yield b"".join(turn)


def _skeleton(value: Any, trim: int = 0) -> tuple[list[bytes], list[LazyArray]]:
    """The JSON around a value's lazy arrays, less `trim` bytes at each end, and those arrays."""
    arrays: list[LazyArray] = []

    def leave_gap(array: LazyArray) -> msgspec.Raw:
        arrays.append(array)
        return msgspec.Raw(_GAP)

    encoded = msgspec.json.encode(value, enc_hook=leave_gap)
    return encoded[trim : len(encoded) - trim].split(_GAP), arrays


def _filled(parts: list[bytes], arrays: list[LazyArray]) -> Iterator[bytes]:
    """The parts of a skeleton, with each lazy array's JSON in the gap that was left for it."""
    for part, array in zip(parts, arrays, strict=False):
        yield part
        yield from array.pieces()
    yield parts[-1]


class StallGuard:
    """Drops a client that leaves one write unread for too long. One timer serves the whole stream."""

    def __init__(self, request: web.Request) -> None:
        self._request = request
        self._timeout = request.app[STATE].settings.client_timeout
        self._loop = asyncio.get_running_loop()
        self._writing_since: float | None = None

    def __enter__(self) -> "StallGuard":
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
        if waited < self._timeout:
            self._timer = self._loop.call_later(max(self._timeout - waited, 0.01), self._check)
        elif self._request.transport is not None:
            self._request.transport.abort()
