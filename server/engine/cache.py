"""Gives sequences their KV blocks, and shares blocks between sequences that begin alike.

A full block is shared as it is. A partly filled one is copied for the sequence that goes on to write in it.
"""

from array import array
from collections.abc import Iterator
from hashlib import blake2b

from ...backends import CacheGroup, Limits
from .blocks import BlockPool
from .sequence import Sequence

NO_BLOCK = -1  # stands in a table for a block that has fallen behind the attention window


class _Group:
    def __init__(self, group: CacheGroup, block_size: int) -> None:
        self.pool = BlockPool(group.blocks)
        self._window, self._block_size = group.window, block_size
        self._sink_blocks = -(-group.sinks // block_size)

    def behind(self, position: int) -> range:
        """The blocks that no token at `position` or later attends to."""
        first_visible = max(position - self._window + 1, 0) // self._block_size if self._window else 0
        return range(self._sink_blocks, max(first_visible, self._sink_blocks))

    def resumable(self, digests: list[bytes]) -> Iterator[int]:
        """Each count of leading blocks that can be skipped, because all that is visible after them is cached."""
        run_start = 0
        for count, digest in enumerate(digests, 1):
            if self.pool.find(digest) is None:
                if count <= self._sink_blocks or not self._window:
                    return
                run_start = count
            elif run_start <= self.behind(count * self._block_size).stop:
                yield count


class Cache:
    """With no groups, as for a backend that keeps its own cache, everything fits and nothing is shared."""

    def __init__(self, limits: Limits) -> None:
        self._block_size, self._max_chunk = limits.block_size, limits.max_num_batched_tokens
        self._groups = [_Group(group, limits.block_size) for group in limits.cache_groups]
        self._shares = bool(self._groups) and not limits.whole_prompts
        self._windowed = any(group.window for group in limits.cache_groups)
        self._copies: list[tuple[int, int, int]] = []

    @property
    def usage(self) -> float:
        """The share of blocks that running sequences hold."""
        return max((1 - group.pool.free / group.pool.size for group in self._groups), default=0.0)

    def cached_prefix(self, sequence: Sequence) -> int:
        """How many of the sequence's leading tokens need not be computed."""
        whole, rest = divmod(sequence.skippable, self._block_size)
        digests = self._digests(sequence, range(whole))
        blocks = max(set.intersection(*([{0, *group.resumable(digests)} for group in self._groups] or [{0}])))
        if blocks == whole and rest and self._shares:
            tail = self._tail_digest(sequence, sequence.skippable)
            # The copy needs a block beside its source, and a sequence that is short of room must manage without.
            if all(
                group.pool.find(tail) is not None
                and group.pool.free > self._wanted(group, sequence, sequence.skippable)
                for group in self._groups
            ):
                return sequence.skippable
        return blocks * self._block_size

    def completed_by(self, sequence: Sequence, start: int, end: int) -> list[bytes]:
        """The digests that computing tokens `start` to `end` publishes: of full blocks, then of a shared tail."""
        digests = self._digests(sequence, range(start // self._block_size, end // self._block_size))
        shared = sequence.job.shared_tokens
        if start < shared <= end and shared % self._block_size and self._shares:
            digests.append(self._tail_digest(sequence, shared))
        return digests

    def attach(self, sequence: Sequence, cached: int) -> bool:
        """Give a sequence its cached prefix, unless the rest of its tokens would not fit beside the others."""
        whole, rest = divmod(cached, self._block_size)
        if any(self._wanted(group, sequence, cached) > group.pool.free for group in self._groups):
            return False
        sequence.tables, sequence.computed = [self._found(group, sequence, cached) for group in self._groups], cached
        for number, (group, table) in enumerate(zip(self._groups, sequence.tables, strict=True)):
            for block in table:
                if block != NO_BLOCK:
                    group.pool.hold(block)
            if rest and (source := group.pool.find(self._tail_digest(sequence, cached))) is not None:
                group.pool.hold(source)
                table.append(group.pool.take())
                self._copies.append((number, source, table[whole]))
        return True

    def take_copies(self) -> list[tuple[int, int, int]]:
        """Group, source and target of each copy that must precede the step now planned."""
        copies, self._copies = self._copies, []
        for number, source, _ in copies:
            self._groups[number].pool.release(source)
        return copies

    def grow(self, sequence: Sequence, count: int) -> bool:
        """Make room for `count` more tokens, in every group or in none."""
        if not self._groups:
            return True
        missing = self._blocks_for(sequence.computed + count) - len(sequence.tables[0])
        if missing <= 0:
            return True
        if any(group.pool.free < missing for group in self._groups):
            return False
        for group, table in zip(self._groups, sequence.tables, strict=True):
            table.extend(group.pool.take() for _ in range(missing))
        return True

    def advance(self, sequence: Sequence, computed: int) -> None:
        """Record progress: publish the blocks it filled, and give back those it left behind a window."""
        before, sequence.computed = sequence.computed, computed
        size = self._block_size
        if before // size == computed // size and before >= sequence.job.shared_tokens and not self._windowed:
            return  # as for most tokens
        digests = self.completed_by(sequence, before, computed)
        for group, table in zip(self._groups, sequence.tables, strict=True):
            for index, digest in enumerate(digests, before // size):
                full = index < computed // size
                group.pool.publish(table[index if full else sequence.job.shared_tokens // size], digest, full=full)
            for index in range(group.behind(before).stop, group.behind(computed).stop):
                group.pool.release(table[index])
                table[index] = NO_BLOCK

    def release(self, sequence: Sequence) -> None:
        for group, table in zip(self._groups, sequence.tables, strict=True):
            for block in reversed(table):  # so that a prefix outlives its continuations
                if block != NO_BLOCK:
                    group.pool.release(block)
        sequence.tables, sequence.computed = [], 0

    def _found(self, group: _Group, sequence: Sequence, cached: int) -> "array[int]":
        behind, digests = group.behind(cached), sequence.digests[: cached // self._block_size]
        found = (None if index in behind else group.pool.find(digest) for index, digest in enumerate(digests))
        return array("i", (NO_BLOCK if block is None else block for block in found))

    def _wanted(self, group: _Group, sequence: Sequence, cached: int) -> int:
        """The free blocks that reading the rest of the sequence takes. Under a window, some come back on the way."""
        length = len(sequence.tokens)
        given_back = len(group.behind(max(length - self._max_chunk - self._block_size, cached)))
        at_once = min(self._blocks_for(length) - given_back, group.pool.size)
        return at_once - sum(map(group.pool.is_held, self._found(group, sequence, cached)))

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._block_size)

    def _digests(self, sequence: Sequence, blocks: range) -> list[bytes]:
        """A block's digest covers the salt, the adapter, and every token up to the block's end."""
        if not (blocks and self._shares):
            return []
        for index in range(len(sequence.digests), blocks.stop):
            sequence.digests.append(self._chained(sequence, index, (index + 1) * self._block_size))
        return sequence.digests[blocks.start : blocks.stop]

    def _tail_digest(self, sequence: Sequence, tokens: int) -> bytes:
        self._digests(sequence, range(tokens // self._block_size))
        return self._chained(sequence, tokens // self._block_size, tokens)

    def _chained(self, sequence: Sequence, index: int, end: int) -> bytes:
        job = sequence.job
        parent = (
            sequence.digests[index - 1]
            if index
            else _digest(_digest(job.adapter.digest) + job.cache_salt.encode(), b"root")
        )
        return _digest(parent + sequence.tokens[index * self._block_size : end].tobytes())


def _digest(data: bytes, kind: bytes = b"") -> bytes:
    return blake2b(data, digest_size=32, person=kind).digest()
