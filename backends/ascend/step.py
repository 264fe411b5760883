"""What attention asks of a step, so that the same code runs eagerly and in a graph."""

from collections.abc import Callable, Hashable
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from ..batch import Batch
from ..torch.step import TorchStep

Derivation = Callable[[Batch], NDArray[Any]]


class AscendStep(TorchStep):
    def derive(self, key: Hashable, derivation: Derivation) -> Tensor:
        """An array made from the batch, on the device. A graph makes it again from each batch that it replays."""
        return self.once(key, lambda: self.upload(derivation(self.batch)))

    def entries(self, group: int, block_size: int) -> Tensor:
        """`Batch.cache_entries`, which the vendor calls slots."""
        return self.derive(("int32 entries", group), lambda batch: batch.cache_entries(group, block_size))
