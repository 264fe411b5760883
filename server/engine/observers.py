"""Lets features follow what the prefix cache gains and loses. With no observer, the pools record nothing."""

from typing import Protocol

from .blocks import BlockPool, Eviction
from .sequence import Sequence


class Observer(Protocol):
    def published(self, sequence: Sequence, blocks: range) -> None:
        """Some pool has published these full blocks of a sequence, or the snapshot after the last."""

    def evicted(self, evictions: list[list[Eviction]]) -> None:
        """What each pool has lost. Nothing that overwrites it has been given to the backend yet."""


class Observers:
    def __init__(self, pools: list[BlockPool]) -> None:
        self.pools = pools  # of each cache group, and then of any recurrent states
        self._observers: list[Observer] = []

    def add(self, observer: Observer) -> None:
        """Observers hear of each change in the order in which they were added."""
        self._observers.append(observer)
        for pool in self.pools:
            pool.evictions = pool.evictions or []

    def published(self, sequence: Sequence, blocks: range) -> None:
        for observer in self._observers if blocks else ():
            observer.published(sequence, blocks)

    def report_evictions(self) -> None:
        """Whoever takes blocks calls this before it awaits anything."""
        if self._observers and any(pool.evictions for pool in self.pools):
            evictions = [pool.evictions or [] for pool in self.pools]
            for pool in self.pools:
                pool.evictions = []
            for observer in self._observers:
                observer.evicted(evictions)
