"""What a model reads its weights from, whatever kind of file holds them."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from pathlib import Path

from ..errors import CheckpointError
from .quantized import Quantized, Weight, dense
from .quantized.form import SplitGroupError


class Weights(ABC):
    """Tensors have transformers' names and shapes. A quantized matrix is one tensor, `MODULE.weight`."""

    source: Path  # what errors name

    @property
    @abstractmethod
    def names(self) -> Collection[str]:
        """Cheap to get and to search."""

    @abstractmethod
    def shape(self, name: str) -> tuple[int, ...]: ...

    @abstractmethod
    def load(self, name: str, part: tuple[slice, ...]) -> Weight | Quantized:
        """A `part` of a tensor that exists, as `cut` gives it. A plain one must be the caller's to keep and change."""

    def view(self, name: str, part: tuple[slice, ...]) -> Weight | Quantized:
        """As `load`, for a caller that repacks it at once. It may be read-only, and lie in the file's own pages."""
        return self.load(name, part)

    def error(self, name: str, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.source}: tensor {name} {problem}")

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def matrix(self, name: str, *shape: int, part: tuple[slice, ...] = (), view: bool = False) -> Weight | Quantized:
        """The tensor of that shape, or only a `part` of it, in the form it is stored in. It may be a `view`."""
        if name not in self:
            raise self.error(name, "is missing")
        if self.shape(name) != shape:
            raise self.error(name, f"is {list(self.shape(name))}; the model's config.json implies {list(shape)}")
        try:
            return self.view(name, part) if view else self.load(name, part)
        except SplitGroupError as error:
            raise self.error(name, f"cannot be split between this many ranks: {error}") from None

    def read(self, name: str, *shape: int, part: tuple[slice, ...] = ()) -> Weight:
        """As `matrix`, but widened if it is quantized."""
        return dense(self.matrix(name, *shape, part=part))
