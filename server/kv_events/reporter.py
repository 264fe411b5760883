"""Turns the tree's changes into events, by comparing them with what subscribers have been told."""

from array import array
from collections.abc import Mapping
from hashlib import blake2b

from ..engine.job import BASE_MODEL, Adapter
from .tree import Node, PrefixTree
from .wire import DEVICE, HOST, AllBlocksCleared, BlockRemoved, BlockStored, Event

# Of one message. They bound a turn of the event loop, and with `hwm` the memory that a stalled subscriber takes.
_MOST_TOKENS = 2048
_MOST_BLOCKS = 128


class Reporter:
    """Reports each of the cache's blocks as one or more parts of `part_size`, so that unlike backends share an index.

    Blocks that begin alike share their first parts. Each is stored once, and removed with the last such block.
    """

    def __init__(self, tree: PrefixTree, block_size: int, part_size: int) -> None:
        self.adapters: Mapping[str, Adapter] = {}
        self._tree = tree
        self._part_size = part_size
        self._at_once = min(max(_MOST_TOKENS // block_size, 1), _MOST_BLOCKS)
        self._names: dict[bytes, str] = {}  # by the adapter's digest
        self._told: dict[bytes, tuple[tuple[int, ...], tuple[str, ...]]] = {}  # each block's parts' hashes, and media
        self._counts: dict[str, dict[int, int]] = {}  # for each medium, how many blocks have each part
        self._events: list[Event] = []  # of the next message
        self._runs: dict[str, BlockStored] = {}  # the last of those for each medium

    def start_over(self, adapters: Mapping[str, Adapter]) -> None:
        """Have the next events clear subscribers' pictures, and then tell all that is cached. Call this first."""
        self.adapters = dict(adapters)
        self._names = {adapter.digest: name for name, adapter in reversed([("", BASE_MODEL), *adapters.items()])}
        self._told = {}
        self._counts = {DEVICE: {}, HOST: {}}
        self._events = [AllBlocksCleared()]
        self._tree.mark_all()

    def take_events(self) -> list[Event]:
        """Those of one message. There may be none, even though more changes wait."""
        gone: dict[str, list[int]] = {DEVICE: [], HOST: []}
        for digest, node, media in self._tree.take_changes(self._at_once):
            hashes, told = self._told.pop(digest, ((), ()))
            if node and (name := self._names.get(node.adapter)) is not None:  # else its adapter has been unloaded
                # Routers pass over a block whose parent they never saw, so a missing one is stored and removed.
                added = [medium for medium in media if medium not in told] if hashes or media else [DEVICE]
                hashes = hashes or self._hashes(digest, node, name)
                for medium in added:
                    self._store(node, name, hashes, medium)
                told = (*told, *added)
                self._told[digest] = (hashes, media)
            for medium in told:
                if medium not in media:
                    gone[medium] += hashes
        for medium, parts in gone.items():
            self._remove(parts, medium)
        events = self._events
        self._events = []
        self._runs = {}
        return events

    def _store(self, node: Node, name: str, hashes: tuple[int, ...], medium: str) -> None:
        counts = self._counts[medium]
        shared = sum(part in counts for part in hashes)  # these are the first
        for part in hashes:
            counts[part] = counts.get(part, 0) + 1
        parent = hashes[shared - 1] if shared else None if node.parent is None else _hash(name, node.parent)
        if medium not in self._runs or self._runs[medium].block_hashes[-1] != parent:
            number = self.adapters[name].number if name else None
            self._runs[medium] = BlockStored([], parent, [], self._part_size, number, medium, name or None)
            self._events.append(self._runs[medium])
        self._runs[medium].block_hashes += hashes[shared:]
        self._runs[medium].token_ids += array("i", node.tokens)[shared * self._part_size :]

    def _remove(self, parts: list[int], medium: str) -> None:
        counts = self._counts[medium]
        removed = []
        for part in parts:
            counts[part] -= 1
            if not counts[part]:
                del counts[part]
                removed.append(part)
        if removed:
            self._events.append(BlockRemoved(removed, medium))

    def _hashes(self, digest: bytes, node: Node, name: str) -> tuple[int, ...]:
        width = self._part_size * array("i").itemsize
        before = node.parent or node.adapter
        inner = (_hash(name, before + node.tokens[:end]) for end in range(width, len(node.tokens), width))
        return (*inner, _hash(name, digest))


def _hash(name: str, content: bytes) -> int:
    """To a router a hash means one path for good, and the adapter's name is part of the path."""
    return int.from_bytes(blake2b(f"{name}\0".encode() + content, digest_size=8).digest(), "big")
