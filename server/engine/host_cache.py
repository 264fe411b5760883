"""A second tier of the prefix cache, in host memory. Blocks go there when evicted, and come back when wanted."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from itertools import accumulate, repeat
from typing import Any, NamedTuple

import numpy as np

from ...backends import Backend, StartupError
from ...backends.kv import KV_DTYPES, Rows
from .blocks import NO_BLOCK, Eviction
from .engine import Engine
from .prefix import EvictedError, NoRoomError, Prefix
from .sequence import Sequence

logger = logging.getLogger(__name__)

_ENTRY_BYTES = 400  # of Python's objects, beside the rows
_PIECE_BYTES = 2**28  # the most in one write, which steps wait behind
_RESTORE_SECONDS = 30

_Key = tuple[int, bytes]  # a place in `Observers.pools`, and a digest
_Saving = asyncio.Task[dict[_Key, Rows]]  # gives nothing if it has failed


class _Wanted(NamedTuple):
    end: int
    keys: list[dict[int, _Key]]  # for each pool, by the block's index in the prefix


class HostCache:
    """Keeps up to `capacity` bytes, and drops the least recently used. It holds no block of the device to save it."""

    def __init__(self, engine: Engine, backend: Backend, capacity: int) -> None:
        """Raises `StartupError` where it could keep nothing."""
        limits = engine.limits
        if limits.whole_prompts or not limits.cache_identity:
            why = "it has no prefix cache" if limits.whole_prompts else limits.why_no_transfer
            raise StartupError(f"this model cannot have --kv-offloading-size: {why}")
        self.capacity = capacity
        self.used = 0
        self.stored_bytes = 0
        self.hit_tokens = 0
        self.failures = 0
        self.on_lost: Callable[[Iterable[bytes]], None] = lambda digests: None
        self._engine = engine
        self._backend = backend
        self._cache = engine.scheduler.cache
        width = limits.block_size * KV_DTYPES[limits.cache_dtype].itemsize
        sizes = [*(features * width for features in limits.cache_features), limits.state_features * 4]
        self._sizes = [size + _ENTRY_BYTES for size in sizes[: len(self._cache.observers.pools)]]
        if capacity < sum(self._sizes):
            raise StartupError(f"--kv-offloading-size is in GiB, and one block takes {sum(self._sizes) / 2**30:.2g}")
        self._entries: OrderedDict[_Key, Rows | _Saving] = OrderedDict()  # least recently used first
        self._saving_bytes = 0
        self._restoring: dict[_Key, asyncio.Event] = {}
        self._at_head: set[Sequence] = set()  # those whose prefixes are on their way
        self._tasks: set[asyncio.Task[Any]] = set()
        self._cache.observers.add(self)
        engine.scheduler.must_wait = self._restores_first

    def has(self, pool: int, digest: bytes) -> bool:
        return (pool, digest) in self._entries

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._entries.clear()
        self.used = 0

    def published(self, sequence: Sequence, blocks: range) -> None:
        """Nothing is copied while the device has it, so the tiers' sizes add up."""

    def evicted(self, evictions: list[list[Eviction]]) -> None:
        """Queue the reads now, and so ahead of whatever overwrites the blocks."""
        for pool, evicted in enumerate(evictions):
            worth_keeping = {(pool, digest): block for digest, block in evicted if block != NO_BLOCK}
            new = [key for key in worth_keeping if key not in self._entries]
            # A prefix is evicted after its continuations, so the last are worth most.
            new = new[max(len(new) - (self.capacity - self._saving_bytes) // self._sizes[pool], 0) :]
            if new:
                self._save(pool, new, [worth_keeping[key] for key in new])
            self._touch(worth_keeping)
        while self.used > self.capacity:
            self._drop([next(iter(self._entries))])

    async def restore(self, prefix: Prefix, *, is_next: bool = False) -> None:
        """Bring back as much of a prefix as lets it resume further on. Raises only `NoRoomError`.

        Until its sequence is next in the queue, it takes no room that was claimed for another.
        """
        while wanted := self._wanted(prefix):
            keys = [key for of_pool in wanted.keys for key in of_pool.values()]
            if other := next((self._restoring[key] for key in keys if key in self._restoring), None):
                await other.wait()  # requests that arrive together share one copy
                continue
            if not (is_next or prefix.claim(wanted.end)):
                return
            done = asyncio.Event()
            self._restoring |= dict.fromkeys(keys, done)
            try:
                self._touch(reversed(keys))
                entries = {key: self._entries[key] for key in keys}  # making room on the device may push these out
                cached = prefix.cached
                prefix.reserve(wanted.end)
                await asyncio.wait_for(self._write(prefix, wanted, entries), _RESTORE_SECONDS)
                self.hit_tokens += wanted.end - cached
            except NoRoomError:
                raise
            except Exception as error:
                self._fail("restore", error, keys)
            finally:
                for key in keys:
                    del self._restoring[key]
                done.set()
            return

    def _restores_first(self, sequence: Sequence, cached: int) -> bool:
        """For the head of the queue, which may have lost its prefix while it waited, or by being preempted."""
        if sequence in self._at_head:
            return True
        size = self._engine.limits.block_size
        if not self._has_any(self._cache.digests(sequence, range(cached // size, sequence.skippable // size))):
            return False
        with self._engine.prefix_of(sequence, sequence.length) as prefix:
            wanted = self._wanted(prefix)
            if not wanted or not (_fits(prefix, wanted) or (self._cache.give_way() and _fits(prefix, wanted))):
                return False

        async def restore() -> None:
            """If another takes the room meanwhile, the next look at the queue starts this over."""
            try:
                with suppress(NoRoomError), self._engine.prefix_of(sequence, sequence.length) as prefix:
                    await self.restore(prefix, is_next=True)
            finally:
                self._at_head.remove(sequence)
                self._engine.wake()

        self._at_head.add(sequence)
        self._start(restore())
        return True

    def _wanted(self, prefix: Prefix) -> _Wanted | None:
        """The furthest end that the two tiers allow between them, unless the device alone does as well."""
        size = prefix.block_size
        digests = prefix.digests[: prefix.length // size]
        if not self._has_any(digests):
            return None
        groups = len(self._cache.pools)
        absent = [
            [pool.find(digest) == NO_BLOCK and (number, digest) not in self._entries for digest in digests]
            for number, pool in enumerate(self._cache.observers.pools)
        ]
        before = [list(accumulate(of_pool, initial=0)) for of_pool in absent[:groups]]  # how many, before each block
        for count in range(len(digests), prefix.cached // size, -1):
            if any(of_pool[count - 1] for of_pool in absent[groups:]):
                continue
            gaps = zip(before, self._cache.behind(count * size), strict=True)
            if all(sums[count] == sums[min(gap.stop, count)] - sums[min(gap.start, count)] for sums, gap in gaps):
                lack = prefix.lacks(count * size)
                indexes = [*lack.blocks, [count - 1] * lack.state]
                keys = [{index: (pool, digests[index]) for index in of_pool} for pool, of_pool in enumerate(indexes)]
                return _Wanted(count * size, keys)
        return None

    async def _write(self, prefix: Prefix, wanted: _Wanted, entries: dict[_Key, Rows | _Saving]) -> None:
        async def rows_of(key: _Key) -> Rows:
            if not isinstance(entry := entries[key], asyncio.Task):
                return entry
            await asyncio.wait([entry])
            if entry.cancelled() or key not in entry.result():
                raise EvictedError("a block was never saved")
            return entry.result()[key]

        *groups, state = wanted.keys
        step = prefix.limits.max_num_batched_tokens // prefix.block_size  # computing as many would hold others longer
        for group, keys in enumerate(groups):
            indexes = list(keys)
            at_once = max(min(step, _PIECE_BYTES // self._sizes[group]), 1)
            for first in range(0, len(indexes), at_once):
                piece = indexes[first : first + at_once]
                parts = [await rows_of(keys[index]) for index in piece]
                await prefix.write_blocks(group, piece, await asyncio.to_thread(np.concatenate, parts))
        for key in state.values():
            await prefix.write_state(wanted.end, await rows_of(key))

    def _save(self, pool: int, keys: list[_Key], blocks: list[int]) -> None:
        numbers = np.array(blocks, np.int32)
        try:
            is_state = pool == len(self._cache.pools)
            reading = self._backend.read_states(numbers + 1) if is_state else self._backend.read_blocks(pool, numbers)
        except Exception as error:
            self._fail("save", error, [])
            return
        size = len(keys) * self._sizes[pool]

        async def keep() -> dict[_Key, Rows]:
            try:
                parts = dict(zip(keys, await asyncio.to_thread(_split, await reading, len(keys)), strict=True))
            except Exception as error:
                self._fail("save", error, keys)
                return {}
            finally:
                self._saving_bytes -= size
            self._entries.update((key, rows) for key, rows in parts.items() if key in self._entries)
            self.stored_bytes += size
            return parts

        self._entries.update(dict.fromkeys(keys, self._start(keep())))
        self.used += size
        self._saving_bytes += size

    def _has_any(self, digests: list[bytes]) -> bool:
        keys = self._entries.keys()
        return not all(keys.isdisjoint(zip(repeat(pool), digests)) for pool in range(len(self._sizes)))

    def _touch(self, keys: Iterable[_Key]) -> None:
        for key in keys:
            if key in self._entries:
                self._entries.move_to_end(key)

    def _drop(self, keys: list[_Key]) -> None:
        for key in keys:
            if self._entries.pop(key, None) is not None:
                self.used -= self._sizes[key[0]]
        self.on_lost(digest for _, digest in keys)

    def _fail(self, action: str, error: Exception, keys: list[_Key]) -> None:
        self.failures += 1
        if self.failures.bit_count() == 1:  # a fault that lasts would otherwise be logged at every step
            logger.warning("the host cache could not %s blocks, which will be computed instead: %r", action, error)
        self._drop(keys)

    def _start(self, work: Coroutine[None, None, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


def _fits(prefix: Prefix, wanted: _Wanted) -> bool:
    try:
        prefix.reserve(wanted.end)
    except NoRoomError:
        return False
    return True


def _split(rows: Rows, count: int) -> list[Rows]:
    """Copies, so that each block's memory is freed with it."""
    return [part.copy() for part in np.split(rows, count)]
