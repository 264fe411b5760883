"""Keeps cached blocks from eviction for a while, at no cost to any sequence."""

from collections.abc import Iterable

from .blocks import NO_BLOCK, BlockPool


class Hold:
    """Cached blocks and states that are wanted soon. `holds` is the set of those that the cache can make give way."""

    def __init__(self, holds: "dict[Hold, None]") -> None:
        self.gave_way = False
        self.wanted: dict[BlockPool, int] = {}  # how many blocks of each pool its owner has claimed
        self._holds = holds
        self._blocks: dict[BlockPool, dict[int, int]] = {}  # for each pool: each block's index in its prefix

    def add(self, pool: BlockPool, indexes: Iterable[int], digests: Iterable[bytes]) -> None:
        """Hold those of these blocks that are cached."""
        held = self._blocks.setdefault(pool, {})
        found = dict(zip(pool.find_all(digests), indexes, strict=True))
        if new := {block: index for block, index in found.items() if block != NO_BLOCK and block not in held}:
            pool.hold(list(new))
            held.update(new)
            self._holds[self] = None

    def lacking(self, pool: BlockPool) -> int:
        """Of the blocks that it wants: those that are not written yet, or have given way."""
        return max(self.wanted.get(pool, 0) - len(self._blocks.get(pool, ())), 0)

    def release(self) -> None:
        """The blocks stay cached, as the most recently used."""
        for pool, held in self._blocks.items():
            pool.release(sorted(held, key=held.__getitem__, reverse=True))  # so that a prefix outlives its end
        self._blocks = {}
        self._holds.pop(self, None)
