"""The KV blocks of one cache group: who holds them, and which free ones are still worth keeping."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...backends.batch import Ints

NO_BLOCK = -1  # stands in a table for a block that is not cached, or has fallen behind the attention window
# Unheld partial blocks that are worth keeping. Each round of a beam search leaves some, which only the next one reads.
IDLE_TAILS = 64


class Eviction(NamedTuple):
    digest: bytes
    block: int  # which holds the content until it is next written; `NO_BLOCK` if that is not worth keeping


class BlockPool:
    """Hands out blocks, counts their holders, and finds cached ones by digest.

    Holders are counted in an array, so that sharing or leaving a long prefix costs no Python for each block.
    """

    def __init__(self, size: int, idle_tails: int = IDLE_TAILS) -> None:
        self.size = size
        self._most_idle_tails = idle_tails
        self.free = size  # blocks that nobody holds
        self._holders = np.zeros(size, np.int32)
        self._blank: list[int] = []  # freed with nothing worth keeping
        self._untouched = 0  # blocks from here on have never been used, and so take no memory yet
        # Cached and unheld, least recently used first. A tail is a block that was published only in part.
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._idle_tails: OrderedDict[int, None] = OrderedDict()
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, list[bytes]] = {}
        self._full: dict[int, bytes] = {}  # the digest of each block that was published whole
        self.evictions: list[Eviction] | None = None  # whoever sets a list here must keep emptying it

    def find(self, digest: bytes) -> int:
        return self._by_digest.get(digest, NO_BLOCK)

    def find_all(self, digests: Iterable[bytes]) -> Iterator[int]:
        return map(self._by_digest.get, digests, repeat(NO_BLOCK))

    def are_held(self, table: Sequence[int]) -> NDArray[np.bool_]:
        blocks = np.array(table, np.int32)
        return np.asarray((blocks != NO_BLOCK) & (self._holders[blocks] > 0))

    def take(self) -> int:
        """Take a block to write to: a blank one, else one never used, else a cached one that nobody holds."""
        if self._blank:
            block = self._blank.pop()
        elif self._untouched < self.size and len(self._idle_tails) <= self._most_idle_tails:
            block = self._untouched
            self._untouched += 1
        else:  # evict a cached block; idle tails go first once there are too many
            tail_first = len(self._idle_tails) > self._most_idle_tails or not self._idle
            block, _ = (self._idle_tails if tail_first else self._idle).popitem(last=False)
            self._unpublish(block, worth_keeping=True)
        self._holders[block] = 1
        self.free -= 1
        return block

    def hold(self, table: Sequence[int]) -> None:
        """Share blocks that `find` gave."""
        blocks = _present(table)
        for block in blocks[self._holders[blocks] == 0].tolist():
            del (self._idle if block in self._full else self._idle_tails)[block]
            self.free -= 1
        self._holders[blocks] += 1

    def publish(self, block: int, digest: bytes, *, full: bool = True) -> None:
        """Offer a block, or as much of it as `digest` covers, to later sequences that begin with the same tokens."""
        if digest not in self._by_digest:
            self._by_digest[digest] = block
            self._digests.setdefault(block, []).append(digest)
            if full:
                self._full[block] = digest

    def discard(self, digest: bytes) -> None:
        """Make a cached block blank, unless somebody holds it."""
        if (block := self.find(digest)) in self._idle:
            del self._idle[block]
            self._unpublish(block, worth_keeping=False)
            self._blank.append(block)

    def release(self, table: Sequence[int]) -> None:
        """Let go of blocks. Of the cached ones that this leaves unheld, the first is evicted first."""
        blocks = _present(table)
        self._holders[blocks] -= 1
        for block in blocks[self._holders[blocks] == 0].tolist():
            self.free += 1
            if block in self._digests:
                (self._idle if block in self._full else self._idle_tails)[block] = None
            else:
                self._blank.append(block)

    def _unpublish(self, block: int, *, worth_keeping: bool) -> None:
        whole = self._full.pop(block, None)
        for digest in self._digests.pop(block):
            del self._by_digest[digest]
            if self.evictions is not None:
                self.evictions.append(Eviction(digest, block if worth_keeping and digest == whole else NO_BLOCK))


def _present(table: Sequence[int]) -> Ints:
    blocks = np.array(table, np.int32)
    return np.asarray(blocks[blocks != NO_BLOCK])
