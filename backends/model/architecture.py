"""What the runtime knows of a model, whatever its kind: before loading, and after."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..batch import Ints
from .linear import Updates
from .loader import Loader
from .operands import Tensor, Window
from .ops import Step
from .stores import Store, Stores


@dataclass(frozen=True, kw_only=True)
class Architecture(ABC):
    """A model as its config describes it."""

    vocab_size: int
    max_length: int
    hidden_size: int
    dtype: str  # what the checkpoint says it was saved in
    overflows_float16: bool = False  # its activations are known to pass 65,504

    @property
    @abstractmethod
    def windows(self) -> tuple[Window, ...]:
        """One for each cache group."""

    @property
    def gives_logits(self) -> bool:
        return False

    @property
    def is_recurrent(self) -> bool:
        """Whether some of its layers keep a state for each sequence."""
        return False

    @abstractmethod
    def build(self, loader: Loader) -> "Transformer": ...


class Transformer(ABC):
    """A loaded model, with its KV cache. Nothing about it changes after loading but the cache."""

    def __init__(self, architecture: Architecture, loader: Loader) -> None:
        self.architecture = architecture
        self.ops = loader.ops
        self.length = loader.length
        self.windows = loader.windows
        self.linears = loader.linears
        self.attentions = loader.attentions
        self.recurrences = loader.recurrences

    @abstractmethod
    def forward(self, step: Step, updates: Updates) -> Tensor:
        """Runs the layers, and gives the hidden states, a row for each token."""

    @abstractmethod
    def head(self, hidden: Tensor) -> Tensor:
        """The logits for some rows of hidden states or, in an embedding model, the states to pool."""

    @property
    def block_bytes(self) -> tuple[int, ...]:
        """What one block takes in each cache group. A recurrent model's states are one more group, the last."""
        sizes = [0] * len(self.windows)
        for shape, attention in self.attentions:
            sizes[shape.group] += attention.block_bytes
        if self.architecture.is_recurrent:
            sizes.append(sum(recurrence.state_bytes for _, recurrence in self.recurrences))
        return tuple(sizes)

    @property
    def block_rows(self) -> int:
        """The tokens that this process holds of a block."""
        return self.ops.block_size

    @cached_property
    def stores(self) -> list[Stores] | None:
        """One for each cache group, and then one for recurrent states. None if some layer's content cannot move."""
        groups: list[list[tuple[Any, int]]] = [[] for _ in self.windows]
        for shape, attention in self.attentions:
            groups[shape.group].append((attention, shape.cached_features))
        states: list[tuple[Any, int]] = [(recurrence, spec.state_size) for spec, recurrence in self.recurrences]
        if not all(isinstance(layer, Store) for layers in (*groups, states) for layer, _ in layers):
            return None
        return [*(Stores(layers, self.block_rows) for layers in groups), Stores(states, 1)]

    def allocate(self, blocks: Sequence[int]) -> None:
        """Makes the cache, with that many blocks in each group."""
        for shape, attention in self.attentions:
            attention.allocate(blocks[shape.group])
        for _, recurrence in self.recurrences:
            recurrence.allocate(blocks[len(self.windows)])

    def copy_blocks(self, copies: Ints) -> None:
        """Makes the copies of `Batch.block_copies`."""
        for shape, attention in self.attentions:
            if len(own := copies[copies[:, 0] == shape.group]):
                attention.copy_blocks(own[:, 1].copy(), own[:, 2].copy())
