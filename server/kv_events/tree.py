"""The cached prefixes as routers think of them: one tree of blocks, whatever the cache groups and states."""

import asyncio
from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from ..engine import Engine
from ..engine.blocks import NO_BLOCK, Eviction
from ..engine.host_cache import HostCache
from ..engine.sequence import Sequence
from .wire import DEVICE, HOST


class Node(msgspec.Struct, gc=False):
    parent: bytes | None
    tokens: bytes  # as `array("i")` has them
    adapter: bytes  # its digest
    children: int = 0


class Change(NamedTuple):
    digest: bytes
    node: Node | None  # None once it has left the tree
    media: tuple[str, ...]  # that hold it now


class PrefixTree:
    """Has the blocks that lead to a point from which a prompt can go on.

    With full attention, that is every cached block. With a window or a recurrent state, blocks are of no use without
    the window's blocks or the snapshot at their end, and so come and go with those.

    Routers match on tokens alone. So salted blocks are left out, as are those from a prompt's first image on.
    """

    def __init__(self, engine: Engine, host: HostCache | None) -> None:
        self.has_changes = asyncio.Event()
        self._cache = engine.scheduler.cache
        self._host = host
        self._block_size = engine.limits.block_size
        self._unwindowed = [number for number, group in enumerate(engine.limits.cache_groups) if not group.window]
        self._nodes: dict[bytes, Node] = {}  # parents come first, here and in the changes
        self._changed: OrderedDict[bytes, None] = OrderedDict()
        self._cache.observers.add(self)  # after the host's tier, which by then has what the device has evicted
        if host:
            host.on_lost = self.lost

    def published(self, sequence: Sequence, blocks: range) -> None:
        job = sequence.job
        if job.cache_salt:
            return
        if job.images:
            blocks = range(blocks.start, min(blocks.stop, job.images[0].start // self._block_size))
        for index, digest in enumerate(self._cache.digests(sequence, blocks), blocks.start):
            if digest in self._nodes:
                self._mark(digest)
            elif self._can_resume(digest):
                self._add(sequence, index)

    def evicted(self, evictions: list[list[Eviction]]) -> None:
        self.lost(digest for of_pool in evictions for digest, _ in of_pool)

    def lost(self, digests: Iterable[bytes]) -> None:
        """A pool or the host's tier no longer has these."""
        for digest in digests:
            if digest in self._nodes:
                self._mark(digest)
                self._prune(digest)

    def mark_all(self) -> None:
        self._changed = OrderedDict.fromkeys(self._nodes)
        self.has_changes.set()

    def take_changes(self, most: int) -> list[Change]:
        """The present state of blocks that may have changed, oldest first."""
        digests = [self._changed.popitem(last=False)[0] for _ in range(min(most, len(self._changed)))]
        if not self._changed:
            self.has_changes.clear()
        return [Change(digest, self._nodes.get(digest), self._media(digest)) for digest in digests]

    def _add(self, sequence: Sequence, last: int) -> None:
        """Add a sequence's block, and those before it that are missing."""
        missing = []
        parent = None
        for index in range(last, -1, -1):
            [digest] = self._cache.digests(sequence, range(index, index + 1))
            if digest in self._nodes:
                parent = digest
                break
            missing.append((index * self._block_size, digest))
        for start, digest in reversed(missing):
            tokens = sequence.tokens(start, start + self._block_size).tobytes()
            self._nodes[digest] = Node(parent, tokens, sequence.job.adapter.digest)
            if parent is not None:
                self._nodes[parent].children += 1
            self._mark(digest)
            self._changed.move_to_end(digest)
            parent = digest

    def _prune(self, digest: bytes | None) -> None:
        while digest is not None and not self._nodes[digest].children and not self._can_resume(digest):
            self._mark(digest)
            if (digest := self._nodes.pop(digest).parent) is not None:
                self._nodes[digest].children -= 1

    def _mark(self, digest: bytes) -> None:
        self._changed[digest] = None
        self.has_changes.set()

    def _can_resume(self, digest: bytes) -> bool:
        pools = range(len(self._cache.observers.pools))
        return all(self._on_device(pool, digest) or self._on_host(pool, digest) for pool in pools)

    def _media(self, digest: bytes) -> tuple[str, ...]:
        """A block behind a window is not needed, and so counts as if it were on the device."""
        if digest not in self._nodes:
            return ()
        on_device = all(self._on_device(pool, digest) for pool in self._unwindowed)
        on_host = bool(self._unwindowed) and all(self._on_host(pool, digest) for pool in self._unwindowed)
        return (DEVICE,) * on_device + (HOST,) * on_host

    def _on_device(self, pool: int, digest: bytes) -> bool:
        return self._cache.observers.pools[pool].find(digest) != NO_BLOCK

    def _on_host(self, pool: int, digest: bytes) -> bool:
        return self._host is not None and self._host.has(pool, digest)
