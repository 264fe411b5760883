from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")


class StepMemo:
    """Holds the uploads and plans that a step's layers share."""

    def __init__(self) -> None:
        self._made: dict[Hashable, Any] = {}

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Only the first layer to ask for `key` calls `make`."""
        if key not in self._made:
            self._made[key] = make()
        made: T = self._made[key]
        return made
