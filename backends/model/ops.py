"""The operations that a backend supplies, and the model is written in."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from numpy.typing import NDArray

from ..batch import Batch, Ints
from .architecture import Activation, Experts

Tensor = Any  # `[tokens, features]`, in the backend's own type
Step = Any  # whatever `Ops.prepare` makes of a batch
Weight = NDArray[Any]  # bfloat16, float16 or float32, on the host

LookupKey = Literal["positions", "adapters"]
Function = Callable[[Tensor], Tensor]
Rotary = Callable[[Tensor, Tensor, Step], tuple[Tensor, Tensor]]  # queries and keys in, and out
Mixture = Callable[[Tensor, Tensor], Tensor]  # of hidden states and the router's logits


class ExpertWeights(NamedTuple):
    gate_up: Weight
    down: Weight


@dataclass(frozen=True, kw_only=True)
class AttentionShape:
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int | None  # a token sees this many tokens, itself included
    group: int  # which of the batch's block tables this layer reads
    sinks: int = 0  # the first tokens of a sequence, which stay visible behind the window
    causal: bool = True  # False for an encoder, whose sequences each come whole in one step

    @property
    def is_plain(self) -> bool:
        """Causal over the whole context, which is all that some fused operators can do."""
        return self.causal and self.window is None

    def sees(self, query_positions: Any, key_positions: Any) -> Any:
        """Which keys each query attends to, for any framework's integer arrays."""
        behind = query_positions - key_positions
        if not self.causal:
            return behind == behind
        if self.window is None:
            return behind >= 0
        return (behind >= 0) & ((behind < self.window) | (key_positions < self.sinks))


class Embedding(Protocol):
    def __call__(self, step: Step) -> Tensor: ...

    def as_head(self) -> Function:
        """A linear function of the same weights, unscaled, for models that tie the two."""


class Attention(Protocol):
    """Attention over one layer's paged cache, which it owns."""

    @property
    def block_bytes(self) -> int: ...

    def allocate(self, blocks: int) -> None:
        """Make the cache, dropping any earlier one."""

    def copy_blocks(self, sources: Ints, targets: Ints) -> None:
        """No block is both a source and a target."""

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, step: Step) -> Tensor:
        """Store this step's keys and values, then attend."""


class WeightMover(Protocol):
    """Streams weights from host memory."""

    def pin(self, weight: Weight) -> Any:
        """In the model's dtype, in host memory that the device can read by itself."""

    def fetch(self, pinned: Sequence[Any]) -> Callable[[], Sequence[Tensor]]:
        """Start copying to the device. Call the result just before the copies are needed."""

    def linear(self, tensor: Tensor, *parts: Tensor) -> Tensor:
        """`parts` are a fetched matrix, and its bias if it has one."""


class Ops(ABC):
    """Methods that take weights are called once, at load, and return the function that a step calls."""

    block_size: int  # tokens in a KV block
    precision: str = "float32"  # of the arithmetic; see `Limits.precision`
    cache_share: float  # the part of free memory that the KV cache takes by default
    rows_per_overhead: float = 128  # tokens that cost as much to compute as a step costs when empty

    def weight_mover(self) -> WeightMover | None:
        """None where weights cannot be streamed."""
        return None

    @abstractmethod
    def free_memory(self) -> int:
        """Bytes free on the device."""

    @abstractmethod
    def prepare(self, batch: Batch) -> Step:
        """Work out and upload, once, what the layers need to know about a batch."""

    @abstractmethod
    def embedding(self, weight: Weight, scale: float) -> Embedding: ...

    @abstractmethod
    def lookup(self, table: Weight, by: LookupKey) -> Callable[[Step], Tensor]:
        """For each token, the row of `table` for its position, or for its adapter's number."""

    @abstractmethod
    def linear(self, weight: Weight, bias: Weight | None = None) -> Function:
        """`weight` is `[outputs, inputs]`."""

    def exact_linear(self, weight: Weight) -> Function:
        """As `linear`, for a small matrix that must not be quantized."""
        return self.linear(weight)

    @abstractmethod
    def norm(self, weight: Weight, eps: float) -> Function:
        """RMS norm of each run of `len(weight)` features: a whole row, or one head."""

    @abstractmethod
    def layer_norm(self, weight: Weight, bias: Weight, eps: float) -> Function: ...

    @abstractmethod
    def rotary(self, table: Weight, head_size: int) -> Rotary:
        """`table` is `Rope.table`. With n pairs, a head's feature i turns with i + n, and those past 2n stay."""

    @abstractmethod
    def attention(self, shape: AttentionShape) -> Attention: ...

    @abstractmethod
    def mixture(self, experts: Experts, weights: Iterable[ExpertWeights], activation: Activation) -> Mixture:
        """The sum of each token's best experts, weighted by the softmax of the router's logits."""

    @abstractmethod
    def gate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        """The activation of the first half of the features, times the second half."""

    @abstractmethod
    def gelu(self, tensor: Tensor) -> Tensor:
        """The exact one, by the error function."""

    @abstractmethod
    def multiply(self, left: Tensor, right: Tensor) -> Tensor: ...

    @abstractmethod
    def add(self, left: Tensor, right: Tensor) -> Tensor: ...

    @abstractmethod
    def split(self, tensor: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
        """Consecutive runs of features."""

    @abstractmethod
    def select(self, tensor: Tensor, rows: Ints) -> Tensor: ...

    @abstractmethod
    def to_float(self, tensor: Tensor) -> Any:
        """As a float32 array of the kind that the backend's `Arrays` work on."""
