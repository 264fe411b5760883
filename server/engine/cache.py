"""Gives sequences their KV blocks, and shares blocks between sequences that begin alike."""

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

    def first_visible(self, position: int) -> int:
        """The first block that a token at `position`, or any later one, attends to."""
        return max(position - self._window + 1, 0) // self._block_size if self._window else 0

    def resumable(self, digests: list[bytes]) -> Iterator[int]:
        """Each count of leading blocks that can be skipped, because all that is visible after them is cached."""
        run_start = 0
        for count, digest in enumerate(digests, 1):
            if self.pool.find(digest) is None:
                run_start = count
            elif run_start <= self.first_visible(count * self._block_size):
                yield count


class Cache:
    """With no groups, as for a backend that keeps its own cache, everything fits and nothing is shared."""

    def __init__(self, limits: Limits) -> None:
        self._block_size, self._max_chunk = limits.block_size, limits.max_num_batched_tokens
        self._groups = [_Group(group, limits.block_size) for group in limits.cache_groups]

    @property
    def usage(self) -> float:
        """The share of blocks that running sequences hold."""
        return max((1 - group.pool.free / group.pool.size for group in self._groups), default=0.0)

    def cached_prefix(self, sequence: Sequence) -> int:
        """How many of the sequence's leading tokens need not be computed."""
        digests = self._digests(sequence, range(sequence.skippable // self._block_size))
        counts = [{0, *group.resumable(digests)} for group in self._groups] or [{0}]
        return max(set.intersection(*counts)) * self._block_size

    def completed_by(self, sequence: Sequence, start: int, end: int) -> list[bytes]:
        """The digests of the blocks that computing tokens `start` to `end` fills."""
        return self._digests(sequence, range(start // self._block_size, end // self._block_size))

    def attach(self, sequence: Sequence, cached: int) -> bool:
        """Give a sequence its cached prefix, unless the rest of its tokens would not fit beside the others."""
        tables = []
        for group in self._groups:
            first = group.first_visible(cached)
            found = map(group.pool.find, sequence.digests[first : cached // self._block_size])
            shared = [block for block in found if block is not None]
            # Under a window, blocks are given back as the prompt is read.
            at_once = self._blocks_for(len(sequence.tokens)) - max(
                group.first_visible(len(sequence.tokens) - self._max_chunk - self._block_size), first
            )
            if at_once - sum(map(group.pool.is_held, shared)) > group.pool.free:
                return False
            tables.append(array("i", [NO_BLOCK] * first + shared))
        for group, table in zip(self._groups, tables, strict=True):
            for block in table[group.first_visible(cached) :]:
                group.pool.hold(block)
        sequence.tables, sequence.computed = tables, cached
        return True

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
        digests = self.completed_by(sequence, before, computed)
        for group, table in zip(self._groups, sequence.tables, strict=True):
            for index, digest in enumerate(digests, before // self._block_size):
                group.pool.publish(table[index], digest)
            for index in range(group.first_visible(before), group.first_visible(computed)):
                group.pool.release(table[index])
                table[index] = NO_BLOCK

    def release(self, sequence: Sequence) -> None:
        for group, table in zip(self._groups, sequence.tables, strict=True):
            for block in reversed(table):  # so that a prefix outlives its continuations
                if block != NO_BLOCK:
                    group.pool.release(block)
        sequence.tables, sequence.computed = [], 0

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._block_size)

    def _digests(self, sequence: Sequence, blocks: range) -> list[bytes]:
        """A block's digest covers the salt and every token up to the block's end."""
        if not (blocks and self._groups):
            return []
        digests, size = sequence.digests, self._block_size
        for index in range(len(digests), blocks.stop):
            parent = digests[-1] if digests else _digest(sequence.job.cache_salt.encode(), b"salt")
            digests.append(_digest(parent + sequence.tokens[index * size : (index + 1) * size].tobytes(), b"block"))
        return digests[blocks.start : blocks.stop]


def _digest(data: bytes, kind: bytes) -> bytes:
    return blake2b(data, digest_size=32, person=kind).digest()
