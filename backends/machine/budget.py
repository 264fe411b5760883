"""One device's memory, shared out among the KV caches of several models."""

from dataclasses import dataclass


@dataclass
class CacheBudget:
    """The models load one after another. Each may take an equal part of what is left, and passes on what it leaves.

    A cache on the host takes memory only as it is written, so asking the system would promise the same bytes to all.
    """

    weights: list[int]  # the bytes of each model that has yet to make its cache, the loading one first
    host_cache_bytes: int = 0  # of all the models' second tiers
    _free: int | None = None  # once all the weights are loaded, and no cache
    _total: int = 0  # of that, for the caches
    _taken: int = 0

    def offer(self, free: int, share: float) -> tuple[int, int]:
        """The most that the loading model's cache could take, and its part. One alone would take `share` of `free`."""
        free -= sum(self.weights[1:])
        if self._free is None:
            self._free = free
            self._total = int(free * share)
        most = max(min(free, self._free - self._taken), 0)
        return most, min(max(self._total - self._taken, 0) // len(self.weights), int(most * share))

    def take(self, size: int) -> None:
        """The loading model has made a cache of `size` bytes."""
        self._taken += size
        del self.weights[0]
