"""The bound on the queue, and who gives way when it is full."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ..engine import Stream


class OverloadedError(Exception):
    def __init__(self, limit: int) -> None:
        super().__init__(f"the queue is full, at {limit} sequences; try again shortly")


@dataclass(eq=False)
class Ticket:
    priority: int
    caller: str
    waiting: int  # sequences that have yet to get a slot
    stream: Stream | None = None  # set while the request could still be turned away: submitted, and none of it begun


class Admission:
    """A full queue refuses a newcomer, unless a less urgent request or a greedier caller can give up its place."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._tickets: dict[Ticket, None] = {}  # oldest first
        self._by_caller: Counter[str] = Counter()
        self._waiting = 0

    @contextmanager
    def place(self, priority: int, caller: str, sequences: int) -> Iterator[Ticket]:
        ticket = Ticket(priority, caller, sequences)
        while self._waiting >= self._limit:
            self._displace_for(ticket)
        self._tickets[ticket] = None
        self._by_caller[caller] += sequences
        self._waiting += sequences
        try:
            yield ticket
        finally:
            self._leave(ticket, ticket.waiting)

    def seated(self, ticket: Ticket) -> None:
        ticket.stream = None
        self._leave(ticket, min(ticket.waiting, 1))

    def _displace_for(self, newcomer: Ticket) -> None:
        candidates = (ticket for ticket in reversed(self._tickets) if ticket.stream)
        victim = max(candidates, key=lambda ticket: (ticket.priority, self._by_caller[ticket.caller]), default=None)
        claim = (newcomer.priority, self._by_caller[newcomer.caller] + newcomer.waiting)
        if not (victim and victim.stream) or (victim.priority, self._by_caller[victim.caller]) <= claim:
            raise OverloadedError(self._limit)
        victim.stream.fail(OverloadedError(self._limit))
        victim.stream.wake()
        self._leave(victim, victim.waiting)

    def _leave(self, ticket: Ticket, sequences: int) -> None:
        ticket.waiting -= sequences
        self._waiting -= sequences
        self._by_caller[ticket.caller] -= sequences
        if not self._by_caller[ticket.caller]:
            del self._by_caller[ticket.caller]
        if not ticket.waiting:
            self._tickets.pop(ticket, None)
