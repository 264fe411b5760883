"""The KV blocks of one cache group: who holds them, and which free ones are still worth keeping."""

from collections import OrderedDict


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._holders: dict[int, int] = {}
        self._blank: list[int] = []
        self._untouched = 0  # blocks from here on have never been used, and so take no memory yet
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and unheld, least recently used first
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}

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
        elif self._untouched < self.size:
            block = self._untouched
            self._untouched += 1
        else:
            block, _ = self._idle.popitem(last=False)
            del self._by_digest[self._digests.pop(block)]
        self._holders[block] = 1
        return block

    def hold(self, block: int) -> None:
        """Share a block that `find` gave."""
        self._idle.pop(block, None)
        self._holders[block] = self._holders.get(block, 0) + 1

    def publish(self, block: int, digest: bytes) -> None:
        """Offer a full block to later sequences that begin with the same tokens."""
        if self._by_digest.setdefault(digest, block) == block:
            self._digests[block] = digest

    def release(self, block: int) -> None:
        self._holders[block] -= 1
        if self._holders[block]:
            return
        del self._holders[block]
        if block in self._digests:
            self._idle[block] = None
        else:
            self._blank.append(block)
