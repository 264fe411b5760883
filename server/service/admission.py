"""The bound on the queue, and who gives way when it is full."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ..engine import Stream


class OverloadedError(Exception):
    def __init__(self, limit: int, unit: str = "sequences") -> None:
        super().__init__(f"the queue is full, at {limit} {unit}; try again shortly")


@dataclass(eq=False)
class Ticket:
    """A request's place in the queue."""

    priority: int
    caller: str
    waiting: int  # sequences that have yet to get a slot
    stream: Stream | None = None  # set while the request could still be turned away: submitted, and none of it begun
    over_limit: bool = False  # let in beside a weaker claim that could not give up its place


class Admission:
    """Counts the sequences that wait for a slot, and holds them to a limit.

    A full queue refuses a newcomer, unless a less urgent request, or one from a caller with more waiting, can be
    evicted.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._tickets: dict[Ticket, None] = {}  # oldest first
        self._by_caller: Counter[str] = Counter()
        self._waiting = 0

    @property
    def waiting(self) -> int:
        """Sequences that have yet to get a slot, those of requests still being prepared included."""
        return self._waiting

    @contextmanager
    def place(self, priority: int, caller: str, sequences: int, *, resumes: bool = False) -> Iterator[Ticket]:
        """Give a request its place in the queue for the scope, or raise `OverloadedError`."""
        ticket = Ticket(priority, caller, sequences)
        while self._waiting >= self._limit and not ticket.over_limit:
            self._make_room_for(ticket, resumes)
        self._tickets[ticket] = None
        self._by_caller[caller] += sequences
        self._waiting += sequences
        try:
            yield ticket
        finally:
            self._leave(ticket, ticket.waiting)

    def scheduled(self, ticket: Ticket) -> None:
        """One of a request's sequences has a slot, so it leaves the queue and the request can no longer be evicted."""
        ticket.stream = None
        self._leave(ticket, min(ticket.waiting, 1))

    def _make_room_for(self, newcomer: Ticket, resumes: bool) -> None:
        """Evict the weakest request that is weaker than the newcomer.

        One that is still being prepared, or has begun, cannot be evicted. If only such are weaker, the newcomer is let
        in over the limit, and up to as many sequences again can be. So is one that began on another worker.
        """
        claim = (newcomer.priority, self._by_caller[newcomer.caller] + newcomer.waiting)
        weaker = [ticket for ticket in reversed(self._tickets) if self._claim(ticket) > claim]
        victim = max((ticket for ticket in weaker if ticket.stream), key=self._claim, default=None)
        if victim and victim.stream:
            victim.stream.fail(OverloadedError(self._limit))
            victim.stream.wake()
            self._leave(victim, victim.waiting)
        elif (weaker or resumes) and sum(one.waiting for one in self._tickets if one.over_limit) < self._limit:
            newcomer.over_limit = True
        else:
            raise OverloadedError(self._limit)

    def _claim(self, ticket: Ticket) -> tuple[int, int]:
        """How strong a request's claim to its place is: by priority, then by its caller's share. Lower is stronger."""
        return ticket.priority, self._by_caller[ticket.caller]

    def _leave(self, ticket: Ticket, sequences: int) -> None:
        ticket.waiting -= sequences
        self._waiting -= sequences
        self._by_caller[ticket.caller] -= sequences
        if not self._by_caller[ticket.caller]:
            del self._by_caller[ticket.caller]
        if not ticket.waiting:
            self._tickets.pop(ticket, None)
