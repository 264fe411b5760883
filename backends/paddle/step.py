from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from ..batch import Batch

T = TypeVar("T")


class PaddleStep:
    """A batch, with the uploads and plans that its layers share."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self._made: dict[Hashable, Any] = {}

    def shared(self, key: Hashable, make: Callable[[Batch], T]) -> T:
        """Only the first layer to ask for `key` calls `make`."""
        if key not in self._made:
            self._made[key] = make(self.batch)
        made: T = self._made[key]
        return made
