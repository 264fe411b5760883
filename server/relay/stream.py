"""Relays a stream: one to the client, from as many workers as it takes."""

import re
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress

import aiohttp
from aiohttp import web

from ..api import sse
from ..api.errors import ApiError
from ..api.journal import END, PREFIX, SUFFIX
from ..api.state import STATE
from .call import Call
from .endings import error_events, is_last
from .upstream import BrokenError, Upstream, chunks_of

MAX_RUN_BYTES = 2**28  # of events that wait for their entry; the last of a response repeats all its logprobs

_ENTRY = re.compile(b"%b(.*)%b" % (PREFIX, SUFFIX))


class Splitter:
    """Parts a worker's stream into entries and events. It gives an event only once the entry after it is whole."""

    def __init__(self) -> None:
        self._held: list[bytes] = []
        self._held_bytes = 0
        self._rest = b""  # after those; an entry may begin in it

    def push(self, chunk: bytes) -> tuple[list[bytes], list[bytes]]:
        """Gives the pieces of the events that can now be sent, and their entries."""
        *parts, rest = _ENTRY.split(self._rest + chunk)
        events = parts[::2]
        if parts and self._held:
            events = self._held + events
            self._held = []
            self._held_bytes = 0
        if len(rest) > len(PREFIX):  # so that a long event is not searched again with every chunk
            begun = rest.find(PREFIX)
            kept = begun if begun >= 0 else len(rest) - len(PREFIX)
            self._held.append(rest[:kept])
            self._held_bytes += kept
            rest = rest[kept:]
        self._rest = rest
        if self._held_bytes + len(rest) > MAX_RUN_BYTES:
            raise ApiError(502, f"an event is over the relay's limit of {MAX_RUN_BYTES} bytes")
        return events, parts[1::2]


class RelayedStream:
    def __init__(self, http: web.Request, upstream: Upstream, call: Call) -> None:
        self._stream = sse.EventStream(http, self._failed, lambda: [sse.COMMENT])
        self._upstream = upstream
        self._call = call
        self._most_bytes = http.app[STATE].settings.max_body_bytes
        self._obstacle = ""  # to asking again
        # The first and the latest events that the client has had, from which an error event goes on.
        self._first: list[bytes] = []
        self._latest: list[bytes] = []

    async def send(self) -> web.StreamResponse:
        async with self._stream.attended():
            await self._upstream.ask(self._call, self._read)
        return self._stream.response

    async def _read(self, answer: aiohttp.ClientResponse) -> None:
        chunks = chunks_of(answer)
        try:
            start = b""
            while len(start) < len(PREFIX) and (chunk := await anext(chunks, b"")):
                start += chunk
            if start.startswith(PREFIX):
                await self._follow_journal(start, chunks)
            elif self._latest:
                raise BrokenError("a worker that keeps no journal took it")
            else:
                await self._pass_on(start, chunks)
        except BrokenError as error:
            if is_last(b"".join(self._latest)):  # the client has had it all
                return
            if self._obstacle:
                raise self._upstream.lost(f"the reply broke off, and {self._obstacle}: {error}") from None
            raise

    async def _follow_journal(self, chunk: bytes, chunks: AsyncIterator[bytes]) -> None:
        splitter = Splitter()
        while chunk:
            events, entries = splitter.push(chunk)
            if entries:
                await self._write(events)
                if entries[-1] == END:
                    with suppress(BrokenError):
                        await anext(chunks, None)  # its end, so that the connection can be used again
                    return
                self._note(entries)
            chunk = await anext(chunks, b"")
        raise BrokenError("the worker left it unfinished")

    async def _pass_on(self, chunk: bytes, chunks: AsyncIterator[bytes]) -> None:
        """Relay whole events from a server that keeps no journal, as an older release does."""
        held = bytearray()
        while chunk:
            held += chunk
            if (end := held.rfind(b"\n\n", max(len(held) - len(chunk) - 1, 0))) >= 0:
                self._obstacle = "its worker keeps no journal"
                await self._write([bytes(held[: end + 2])])
                del held[: end + 2]
            elif len(held) > MAX_RUN_BYTES:
                raise ApiError(502, f"an event is over the relay's limit of {MAX_RUN_BYTES} bytes")
            chunk = await anext(chunks, b"")
        raise BrokenError("the worker left it unfinished")  # unless its last event has gone

    async def _write(self, events: list[bytes]) -> None:
        if any(events):
            self._latest = events
            self._first = self._first or events
            await self._stream.write(events)

    def _note(self, entries: list[bytes]) -> None:
        journal = self._call.journal
        if not self._obstacle and (more := b" ".join(filter(None, entries))):
            journal += b" " + more if journal else more
            if self._call.size > self._most_bytes:
                self._obstacle = f"with its journal the request is over the limit of {self._most_bytes} bytes"
                journal.clear()

    def _failed(self, error: ApiError) -> Iterable[bytes]:
        return error_events(self._call.path, error, b"".join(self._first), b"".join(self._latest))
