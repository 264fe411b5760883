"""Moves a prompt's keys, values and recurrent state out of the prefix cache, or into it.

What is written here is published like anything computed, so the job that follows is an ordinary cache hit.
"""

import asyncio
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ...backends import Backend, Limits
from ...backends.batch import Ints
from ...backends.kv import Rows
from . import sequence
from .blocks import NO_BLOCK, BlockPool
from .cache import Cache
from .holds import Hold

_SPARE_BLOCKS = 2  # what admission wants free before it copies a partly filled block


class NoRoomError(Exception):
    """The running sequences need the blocks that a prefix would take."""


class EvictedError(Exception):
    """What was to be read is not cached."""


class Lack(NamedTuple):
    blocks: list[list[int]]  # for each cache group, indexes into `Prefix.digests`
    state: bool


class Prefix:
    """The tokens of a job's prompt that can come from the cache, which is at most all but the last.

    An `end` is a number of leading tokens after which a job can resume: `length`, or the edge of a block before it.
    Whatever is kept or written stays held until `release`, or until a sequence is short of room.
    """

    def __init__(
        self,
        probe: sequence.Sequence,
        length: int,
        cache: Cache,
        backend: Backend,
        limits: Limits,
        wake: Callable[[], None],
    ) -> None:
        self.job = probe.job
        self.limits = limits
        self.block_size = limits.block_size
        self.length = min(probe.skippable, length)
        self.digests = cache.digests_up_to(probe, self.length)  # of each block, of which the last may be partly filled
        self.root = probe.prompt.root  # covers the salt and the adapter
        self._probe = probe  # only its tokens are used
        self._cache = cache
        self._backend = backend
        self._wake = wake
        self._hold = Hold(cache.holds)

    @property
    def cached(self) -> int:
        """How many of its tokens a job would not compute, if it began now."""
        return min(self._cache.cached_prefix(self._probe), self.length)

    @property
    def gave_way(self) -> bool:
        """Since `reserve`, which must then be called again before anything more is written."""
        return self._hold.gave_way

    def digest_at(self, end: int) -> bytes:
        """What the recurrent state after `end` tokens is published under."""
        return self.digests[(end - 1) // self.block_size]

    def needed(self, end: int, margin: int = 0) -> list[list[int]]:
        """For each group, the blocks that resuming at `end` takes, and `margin` tokens more at each side of a gap."""
        edge = max(end - margin, 0) // self.block_size * self.block_size
        count = -(-end // self.block_size)
        gaps = [gap[margin // self.block_size :] if gap.start else gap for gap in self._cache.behind(edge)]
        return [[*range(min(gap.start, count)), *range(gap.stop, count)] for gap in gaps]

    def has_blocks(self, group: int, indexes: Sequence[int]) -> bool:
        return NO_BLOCK not in self._cache.pools[group].find_all(self.digests[index] for index in indexes)

    def lacks(self, end: int) -> Lack:
        """What must be written before a job can resume at `end`."""
        blocks = [
            [index for index in indexes if pool.find(self.digests[index]) == NO_BLOCK]
            for pool, indexes in zip(self._cache.pools, self.needed(end), strict=True)
        ]
        states = self._cache.states
        return Lack(blocks, bool(states and end and states.pool.find(self.digest_at(end)) == NO_BLOCK))

    def keep(self, end: int, margin: int = 0) -> None:
        """Hold whatever is cached of what is `needed`."""
        for pool, indexes in zip(self._cache.pools, self.needed(end, margin), strict=True):
            self._hold.add(pool, indexes, [self.digests[index] for index in indexes])
        if self._cache.states and end:
            self._hold.add(self._cache.states.pool, [0], [self.digest_at(end)])

    def claim(self, end: int) -> bool:
        """Have later claims leave room for the tokens up to `end`, until `release`. False if there is none yet.

        So one import never evicts what another has brought, even once that has given way.
        """
        needs = [
            (pool, [self.digests[index] for index in indexes], _SPARE_BLOCKS)
            for pool, indexes in zip(self._cache.pools, self.needed(end), strict=True)
        ]
        if self._cache.states:
            needs.append((self._states, [self.digest_at(end)], 1))
        claims = self._cache.claims
        ahead = [hold for hold in claims if hold is not self._hold and claims[hold] <= self.job.priority]
        for pool, digests, spare in needs:
            unheld = len(digests) - int(pool.are_held(list(pool.find_all(digests))).sum())
            if pool.free < min(unheld + spare, pool.size) + sum(hold.lacking(pool) for hold in ahead):
                return False
        self._hold.wanted = {pool: len(digests) + spare for pool, digests, spare in needs}
        claims[self._hold] = self.job.priority
        return True

    def reserve(self, end: int) -> Lack:
        """Begin to bring in the tokens up to `end`. Gives what to write, or raises `NoRoomError`."""
        self._hold.gave_way = False
        self.keep(end)
        lack = self.lacks(end)
        for pool, indexes in zip(self._cache.pools, lack.blocks, strict=True):
            self._check_room(pool, len(indexes))
        if lack.state:
            self._check_room(self._states, 1)
        return lack

    def release(self) -> None:
        self._hold.release()
        self._cache.claims.pop(self._hold, None)

    async def read_blocks(self, group: int, indexes: Sequence[int]) -> Rows:
        """The rows of those blocks, in rising order, with none past `length`. Raises `EvictedError`."""
        blocks = _found(self._cache.pools[group], [self.digests[index] for index in indexes])
        rows = await self._backend.read_blocks(group, blocks)
        return rows[: len(rows) - max((indexes[-1] + 1) * self.block_size - self.length, 0)]

    async def read_state(self, end: int) -> Rows:
        """One row. Raises `EvictedError`."""
        return await self._backend.read_states(_found(self._states, [self.digest_at(end)]) + 1)

    async def write_blocks(self, group: int, indexes: Sequence[int], rows: Rows) -> None:
        """Publish blocks, from rows as `read_blocks` gives them. Raises `NoRoomError`, or as the backend does."""
        unfilled = max((indexes[-1] + 1) * self.block_size - self.length, 0)
        if len(rows) + unfilled == len(indexes) * self.block_size and unfilled:
            rows = np.concatenate([rows, np.zeros((unfilled, *rows.shape[1:]), rows.dtype)])
        pool = self._cache.pools[group]
        await self._write(pool, indexes, lambda blocks: self._backend.write_blocks(group, blocks, rows))

    async def write_state(self, end: int, row: Rows) -> None:
        index = (end - 1) // self.block_size
        await self._write(self._states, [index], lambda states: self._backend.write_states(states + 1, row))

    @property
    def _states(self) -> BlockPool:
        assert self._cache.states is not None
        return self._cache.states.pool

    async def _write(
        self, pool: BlockPool, indexes: Sequence[int], write: "Callable[[Ints], asyncio.Future[None]]"
    ) -> None:
        """Take, write, publish and hold. Only for the length of this call can its blocks not give way."""
        self._check_room(pool, len(indexes))
        blocks = [pool.take() for _ in indexes]
        self._cache.observers.report_evictions()
        try:
            await asyncio.sleep(0)  # a step that was just launched may copy from one of them, so it must begin first
            await write(np.array(blocks, np.int32))
            digests = [self.digests[index] for index in indexes]
            for block, index, digest in zip(blocks, indexes, digests, strict=True):
                pool.publish(block, digest, full=(index + 1) * self.block_size <= self.length)
            self._hold.add(pool, indexes, digests)
            full = range(indexes[0], min(indexes[-1] + 1, self.length // self.block_size))
            self._cache.observers.published(self._probe, full)
        finally:
            pool.release(blocks)
            self._wake()  # a sequence may have found no room meanwhile

    def _check_room(self, pool: BlockPool, count: int) -> None:
        if self._hold.gave_way or pool.free < count:
            raise NoRoomError("the cache has no room for it")


def _found(pool: BlockPool, digests: list[bytes]) -> Ints:
    blocks = list(pool.find_all(digests))
    if NO_BLOCK in blocks:
        raise EvictedError("it is no longer cached")
    return np.array(blocks, np.int32)
