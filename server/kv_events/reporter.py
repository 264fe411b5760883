"""Turns the tree's changes into events, by comparing them with what subscribers have been told."""

import zlib
from array import array
from collections import defaultdict
from collections.abc import Mapping

from ..engine.job import BASE_MODEL, Adapter
from .tree import Node, PrefixTree
from .wire import DEVICE, AllBlocksCleared, BlockRemoved, BlockStored, Event

# Of one message. They bound a turn of the event loop, and with `hwm` the memory that a stalled subscriber takes.
_MOST_TOKENS = 2048
_MOST_BLOCKS = 128


class Reporter:
    """Reports each of the cache's blocks as one or more of `reported_size`, so that unlike backends share an index."""

    def __init__(self, tree: PrefixTree, block_size: int, reported_size: int) -> None:
        self.adapters: Mapping[str, Adapter] = {}
        self._tree = tree
        self._size = reported_size
        self._parts = block_size // reported_size
        self._at_once = min(max(_MOST_TOKENS // block_size, 1), _MOST_BLOCKS)
        self._names: dict[bytes, str] = {BASE_MODEL.digest: ""}  # by the adapter's digest
        self._told: dict[bytes, tuple[str, tuple[str, ...]]] = {}  # each block's adapter, and its media
        self._clears = False

    def start_over(self, adapters: Mapping[str, Adapter]) -> None:
        """Have the next events clear subscribers' pictures, and then tell all that is cached."""
        self.adapters = dict(adapters)
        self._names = {adapter.digest: name for name, adapter in reversed(self.adapters.items())}
        self._names[BASE_MODEL.digest] = ""
        self._told = {}
        self._clears = True
        self._tree.mark_all()

    def take_events(self) -> list[Event]:
        """Those of one message. There may be none, even though more changes wait."""
        events: list[Event] = [AllBlocksCleared()] if self._clears else []
        self._clears = False
        runs: dict[str, BlockStored] = {}  # the latest of each medium
        removed: dict[str, list[int]] = defaultdict(list)
        for digest, node, media in self._tree.take_changes(self._at_once):
            name, told = self._told.pop(digest, (None, ()))
            if node and node.adapter in self._names:  # no request can name an adapter that has been unloaded
                added = [medium for medium in media if medium not in told]
                if name is None and not media:
                    # Routers pass over a block whose parent they never saw, so a missing one is stored and removed.
                    added = [DEVICE]
                name = self._names[node.adapter]
                for medium in added:
                    self._store(digest, node, name, medium, runs, events)
                told = (*told, *added)
                self._told[digest] = (name, media)
            for medium in told:
                if medium not in media:
                    removed[medium] += self._hashes(digest, name or "")
        return events + [BlockRemoved(hashes, medium) for medium, hashes in removed.items()]

    def _store(
        self, digest: bytes, node: Node, name: str, medium: str, runs: dict[str, BlockStored], events: list[Event]
    ) -> None:
        parent = None if node.parent is None else self._hashes(node.parent, name)[-1]
        if medium not in runs or runs[medium].block_hashes[-1] != parent:
            number = self.adapters[name].number if name else None
            runs[medium] = BlockStored([], parent, [], self._size, number, medium, name or None)
            events.append(runs[medium])
        runs[medium].block_hashes += self._hashes(digest, name)
        runs[medium].token_ids += array("i", node.tokens)

    def _hashes(self, digest: bytes, name: str) -> range:
        """To a router a hash means one path for good, and the adapter's name is part of the path."""
        first = int.from_bytes(digest[:8], "big") >> 1 ^ zlib.crc32(name.encode())
        return range(first, first + self._parts)
