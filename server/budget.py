"""Memory that requests share."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager


class Budget:
    """A number of bytes that requests claim shares of, waiting when too few are left.

    Room goes to the newest claim that fits, so that nobody waits for a whole backlog of stalled clients. A claim that
    is larger than the budget is met when it is the only one.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self.waiting: dict[Claim, None] = {}  # oldest first

    @contextmanager
    def claim(self, size: int) -> Iterator["Claim"]:
        """Ask for room, without waiting for it. The scope's end gives it back, or withdraws the claim."""
        claim = Claim(size)
        if not self._grant(claim):
            self.waiting[claim] = None
        try:
            yield claim
        finally:
            self.waiting.pop(claim, None)
            self.shrink(claim, 0)

    def shrink(self, claim: "Claim", size: int) -> None:
        """Reduce a granted claim to `size`, and offer what that frees to those that wait."""
        if claim.granted.is_set():
            self.used -= claim.size - size
            claim.size = size
            for waiter in reversed(list(self.waiting)):
                if self._grant(waiter):
                    del self.waiting[waiter]

    def _grant(self, claim: "Claim") -> bool:
        if self.used == 0 or claim.size == 0 or self.used + claim.size <= self.limit:
            self.used += claim.size
            claim.granted.set()
        return claim.granted.is_set()


class Claim:
    def __init__(self, size: int) -> None:
        self.size = size
        self.granted = asyncio.Event()
