"""Streams a reply, for every generating route. For a relay it also keeps the journal, and replays what came in it."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Iterable, Sequence
from itertools import chain

from aiohttp import web

from ..service import Admitted, Delta, Model, Reply, Usage
from . import sse
from .errors import ApiError
from .journal import END, Journal, framed
from .state import EXCHANGE, Answer, generate

_REPLAYED_AT_ONCE = 128  # entries, portions and tokens
_TRY_ELSEWHERE = (429, 503)


class EventWriter(ABC):
    """One API's events. The same calls must leave it in the same state, whether or not the bytes are read."""

    repeats_logprobs = False  # in a later event than their own

    @abstractmethod
    def events(self, deltas: Sequence[Delta], usage: Usage) -> Iterable[bytes]: ...

    def last_events(self, usage: Usage) -> Iterable[bytes]:
        return ()

    def failed(self, error: ApiError) -> Iterable[bytes]:
        return [sse.event(error.body())]

    def keep_alive(self) -> Iterable[bytes]:
        return [sse.COMMENT]


async def respond(
    http: web.Request, model: Model, admitting: Awaitable[Admitted], writer: EventWriter, journal: Journal
) -> Answer:
    """Wait for a request to be admitted, and give the sending of its events.

    Silences in either are filled. A failure before anything is sent still gets its status.
    """
    sender = _JournalSender(http, writer, journal) if EXCHANGE.get().is_relayed else _Sender(http, writer)
    async with sender.stream.attended():
        return sender.send(model, await admitting)
    return sender.ended()


class _Sender:
    def __init__(self, http: web.Request, writer: EventWriter) -> None:
        self.stream = sse.EventStream(http, self._failed, self._keep_alive)
        self._writer = writer

    async def send(self, model: Model, admitted: Admitted) -> web.StreamResponse:
        async with self.stream.attended(), generate(model, admitted) as reply:
            await self._send(reply)
        return self.stream.response

    async def ended(self) -> web.StreamResponse:
        return self.stream.response

    async def _send(self, reply: Reply) -> None:
        async for deltas in reply:
            await self.stream.write(self._writer.events(deltas, reply.usage))
        await self.stream.write(self._writer.last_events(reply.usage))

    def _failed(self, error: ApiError) -> Iterable[bytes]:
        return self._writer.failed(error)

    def _keep_alive(self) -> Iterable[bytes]:
        return self._writer.keep_alive()


class _JournalSender(_Sender):
    """The relay passes events on only once their entry has come. So the journal tells just what the client has had."""

    def __init__(self, http: web.Request, writer: EventWriter, journal: Journal) -> None:
        super().__init__(http, writer)
        self.stream.opening = journal.opening()
        self._journal = journal
        self._has_caught_up = journal.is_new
        self._has_gone_on = journal.is_new  # with output of its own
        self._is_ending = False  # what is sent from here on waits for the end mark

    async def _send(self, reply: Reply) -> None:
        await self._replay(reply)
        reply.keep_portions(with_logprobs=self._writer.repeats_logprobs)
        async for deltas in reply:
            self._has_gone_on = True
            self._is_ending = reply.is_beam_search  # its beams come all at once, and cannot be taken up in part
            entry = b"" if self._is_ending else self._journal.entry(reply.take_portions(), deltas)
            await self.stream.write(chain(self._writer.events(deltas, reply.usage), [entry]))
        self._is_ending = True
        await self.stream.write(chain(self._writer.last_events(reply.usage), [framed(END)]))

    async def _replay(self, reply: Reply) -> None:
        """Do all that was done for the entries so far, and send none of it."""
        work = 0
        for entry in self._journal.take_entries():
            deltas = reply.replay(entry.portions)
            self._journal.check(entry, deltas)
            if deltas:
                self._writer.events(deltas, reply.usage)
            else:
                self._writer.keep_alive()
                work = _REPLAYED_AT_ONCE  # it may repeat much of the request
            work += 1 + sum(1 + len(portion.tokens) for portion in entry.portions)
            if work >= _REPLAYED_AT_ONCE:
                work = 0
                await asyncio.sleep(0)
        self._has_caught_up = True

    def _failed(self, error: ApiError) -> Iterable[bytes]:
        is_unfit = error.status < 500 and not self._has_gone_on  # another worker took the same request
        if error.status in _TRY_ELSEWHERE or is_unfit or not self._has_caught_up:
            return ()  # a stream without its end mark is one to ask for again
        return chain(super()._failed(error), [framed(END)])

    def _keep_alive(self) -> Iterable[bytes]:
        if self._is_ending or not self._has_caught_up:
            return [sse.COMMENT]
        return chain(super()._keep_alive(), [self._journal.entry([], [])])
