"""The KV blocks of one cache group: who holds them, and which free ones are still worth keeping."""

from collections import OrderedDict

_IDLE_TAILS = 64  # each round of a beam search leaves some behind, and needs them only until the next


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._holders: dict[int, int] = {}
        self._blank: list[int] = []
        self._untouched = 0  # blocks from here on have never been used, and so take no memory yet
        # Cached and unheld, least recently used first. A tail is a block that was published only in part.
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._idle_tails: OrderedDict[int, None] = OrderedDict()
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, list[bytes]] = {}
        self._full: set[int] = set()

    @property
    def free(self) -> int:
        return self.size - len(self._holders)

    def is_held(self, block: int) -> bool:
        return block in self._holders

    def find(self, digest: bytes) -> int | None:
        return self._by_digest.get(digest)

    def take(self) -> int:
        """A block to write to."""
        if self._blank:
            block = self._blank.pop()
        elif self._untouched < self.size and len(self._idle_tails) <= _IDLE_TAILS:
            block = self._untouched
            self._untouched += 1
        else:
            tail_first = len(self._idle_tails) > _IDLE_TAILS or not self._idle
            block, _ = (self._idle_tails if tail_first else self._idle).popitem(last=False)
            self._full.discard(block)
            for digest in self._digests.pop(block):
                del self._by_digest[digest]
        self._holders[block] = 1
        return block

    def hold(self, block: int) -> None:
        """Share a block that `find` gave."""
        self._idle.pop(block, None)
        self._idle_tails.pop(block, None)
        self._holders[block] = self._holders.get(block, 0) + 1

    def publish(self, block: int, digest: bytes, *, full: bool = True) -> None:
        """Offer a block, or as much of it as `digest` covers, to later sequences that begin with the same tokens."""
        if digest not in self._by_digest:
            self._by_digest[digest] = block
            self._digests.setdefault(block, []).append(digest)
            if full:
                self._full.add(block)

    def release(self, block: int) -> None:
        self._holders[block] -= 1
        if self._holders[block]:
            return
        del self._holders[block]
        if block in self._digests:
            (self._idle if block in self._full else self._idle_tails)[block] = None
        else:
            self._blank.append(block)
