"""The operations that a backend supplies, and the model is written in."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Literal, Protocol

import numpy as np

from ..batch import Batch, Ints
from ..checkpoint import Matrix, Weight
from ..checkpoint.quantized import Quantized, dense, join, parts
from ..checkpoint.quantized.rounding import round_to_int4, round_to_int8
from .operands import (
    Activation,
    AttentionShape,
    ClampedSwiglu,
    ExpertWeights,
    Function,
    Gating,
    QuantizedExperts,
    RotaryShape,
    Routing,
    Tensor,
)
from .recurrence import Recurrence, RecurrenceSpec

Step = Any  # whatever `Ops.prepare` makes of a batch
Routed = Any  # each token's experts and their shares, in whatever form `Ops.router` hands them to `Ops.experts`

LookupKey = Literal["positions", "adapters", "token_types"]
Rotary = Callable[[Tensor, Tensor, Step], tuple[Tensor, Tensor]]  # queries and keys in, and out
AddNorm = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # gives the norm of a sum, and the sum
Attend = Callable[[Tensor, Tensor, Tensor, Step], Tensor]  # of queries, keys and values
Router = Callable[[Tensor], Routed]
Experts = Callable[[Tensor, Routed], Tensor]


class Embedding(Protocol):
    def __call__(self, step: Step) -> Tensor: ...

    def as_head(self) -> Function:
        """A linear function of the same weights, unscaled, for models that tie the two."""


class Attention(Protocol):
    """Attention over one layer's paged cache, which it owns. Its KV can move if it is also a `Store`."""

    @property
    def block_bytes(self) -> int: ...

    def allocate(self, blocks: int) -> None:
        """Make the cache, dropping any earlier one."""

    def copy_blocks(self, sources: Ints, targets: Ints) -> None:
        """No block is both a source and a target."""

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, step: Step) -> Tensor:
        """Store this step's keys and values, then attend.

        `values` may be None where they are part of the keys. Both are None where a layer only reads a shared cache.
        """


class Ops(ABC):
    """Methods that take weights are called once, at load, and return the function that a step calls."""

    block_size: int  # tokens in a KV block
    precision: str = "float32"  # of the arithmetic; see `Limits.precision`
    cache_share: float  # the part of free memory that the KV cache takes by default
    in_host_memory = False  # its device has no memory of its own
    step_overhead_tokens: float = 128  # a step's fixed cost, as the number of tokens that take as long to compute
    quantization: str | None = None  # what `quantize` rounds to: int8 or int4
    int4_group_size = 32
    sees_ahead = True  # its attention honours `Batch.last_seen`
    tower_rows = 2048  # the patches that a vision tower takes at once
    repacks = False  # it copies every matrix into a layout of its own, and so takes them in parts, by `Weights.view`
    widened_weights = 0  # how many `widen` has been given
    widened_bytes = 0  # and what they took while packed

    @abstractmethod
    def free_memory(self) -> int:
        """Bytes free on the device."""

    @abstractmethod
    def prepare(self, batch: Batch) -> Step:
        """Work out and upload, once, what the layers need to know about a batch."""

    @abstractmethod
    def embedding(self, weight: Weight, scale: float) -> Embedding:
        """Each token's row of `weight`, times `scale`."""

    @abstractmethod
    def lookup(self, table: Weight, by: LookupKey) -> Callable[[Step], Tensor]:
        """For each token, the row of `table` for its position, its adapter's number or its type."""

    @abstractmethod
    def linear(self, weight: Weight, bias: Weight | None = None) -> Function:
        """The product with a matrix of `[outputs, inputs]`, plus the bias."""

    def exact_linear(self, weight: Weight, bias: Weight | None = None) -> Function:
        """As `linear`, for a small matrix that must not be quantized."""
        return self.linear(weight, bias)

    def float32_linear(self, weight: Weight, bias: Weight | None = None) -> Function:
        """As `exact_linear`, in float32 whatever the model's dtype. Only a router can take its result."""
        return self.exact_linear(weight, bias)

    @abstractmethod
    def head_linear(self, weights: Weight) -> Function:
        """Each head's product with its own matrix, of `[heads, outputs, inputs]`. They are never quantized."""

    def output_head(self, weight: Weight) -> Function:
        """As `linear`, for the matrix that gives the logits, which suffers more than the others from rounding."""
        return self.linear(weight)

    def quantize(self, matrix: Matrix) -> Matrix:
        """A layer's matrix, with its plain parts rounded if `quantization` is set."""
        if self.quantization is None:
            return matrix
        rounded = (
            round_to_int8 if self.quantization == "int8" else partial(round_to_int4, group_size=self.int4_group_size)
        )
        return join([part if isinstance(part, Quantized) else rounded(part) for part in parts(matrix)])

    def quantized_embedding(self, matrix: Matrix, scale: float) -> Embedding:
        """As `embedding`. This and the next two widen the weights, unless a backend can keep them packed."""
        return self.embedding(self.widen(matrix), scale)

    def quantized_linear(self, matrix: Matrix, bias: Weight | None = None) -> Function:
        return self.linear(self.widen(matrix), bias)

    def quantized_experts(self, weights: QuantizedExperts, activation: Gating) -> Experts:
        return self.experts(self.widen_experts(weights), activation)

    @property
    def coarsest_precision(self) -> str:
        """`Limits.precision`, once the model is built."""
        return self.quantization or self.precision

    @property
    def weight_dtype(self) -> str:
        """What `linear` holds a float32 matrix in."""
        return self.precision

    def widen(self, matrix: Matrix) -> Weight:
        """The matrix as a plain one, counted so that the log can say what that costs."""
        for part in parts(matrix):
            if isinstance(part, Quantized):
                self.widened_weights += part.shape[0] * part.shape[1]
                self.widened_bytes += part.nbytes
        return dense(matrix)

    def widen_experts(self, weights: QuantizedExperts) -> ExpertWeights:
        def stack(matrices: Sequence[Matrix]) -> Weight:
            dtype = self.weight_dtype if self.weight_dtype in ("bfloat16", "float16") else "float32"
            stacked = np.empty((len(matrices), *matrices[0].shape), dtype)
            for place, matrix in enumerate(matrices):
                stacked[place] = self.widen(matrix)
            return stacked

        return ExpertWeights(stack(weights.gate_up), stack(weights.down), weights.held, weights.biases)

    @abstractmethod
    def norm(self, weight: Weight, eps: float) -> Function:
        """RMS norm of each run of `len(weight)` features: a whole row, or one head."""

    def add_norm(self, weight: Weight, eps: float) -> AddNorm:
        """`add` and then `norm` over whole rows, which a backend may fuse."""
        norm = self.norm(weight, eps)

        def add_and_normalise(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
            total = self.add(left, right)
            return norm(total), total

        return add_and_normalise

    @abstractmethod
    def layer_norm(self, weight: Weight, bias: Weight, eps: float) -> Function:
        """Layer norm of each row."""

    @abstractmethod
    def rotary(self, table: Weight, shape: RotaryShape) -> Rotary:
        """Turns queries and keys by `Rope.table`. With n pairs, a head's feature i turns with i + n; the rest stay."""

    @abstractmethod
    def attention(self, shape: AttentionShape) -> Attention: ...

    def rotary_attention(self, rotary: Rotary, attention: Attention) -> Attend:
        """One and then the other. A backend may turn the keys as it writes them to the cache."""
        return lambda queries, keys, values, step: attention(*rotary(queries, keys, step), values, step)

    @abstractmethod
    def recurrence(self, spec: RecurrenceSpec) -> Recurrence:
        """A convolution or a scan. Its weights are float32."""

    @abstractmethod
    def router(self, routing: Routing, bias: Weight | None = None, scales: Weight | None = None) -> Router:
        """Chooses each token's experts from its logits.

        `bias` is added to the scores for the choice alone, and `scales` multiply the final shares. Each is a float32
        for each expert.
        """

    @abstractmethod
    def experts(self, weights: ExpertWeights, activation: Gating) -> Experts:
        """For each token, the sum of its experts' MLPs times their shares. Experts not held add nothing."""

    def gate(self, activation: Gating, width: int) -> Function:
        """The activation of the first `width` features, times the next `width` if it is gated."""

        def between(features: Tensor) -> Tensor:
            if activation == "squared_relu":
                positive = self.clamp(features, 0, math.inf)
                return self.multiply(positive, positive)
            gate, up = self.split(features, (width, width))
            if isinstance(activation, ClampedSwiglu):
                limit, alpha = activation
                steep = self.activate(self.scale(self.clamp(gate, -math.inf, limit), alpha), "silu")
                opened = self.scale(steep, 1 / alpha)
                return self.add(self.multiply(opened, self.clamp(up, -limit, limit)), opened)
            return self.multiply(self.activate(gate, activation), up)

        return between

    @abstractmethod
    def clamp(self, tensor: Tensor, low: float, high: float) -> Tensor: ...

    @abstractmethod
    def activate(self, tensor: Tensor, activation: Activation) -> Tensor: ...

    @abstractmethod
    def scale(self, tensor: Tensor, factor: float) -> Tensor: ...

    @abstractmethod
    def scale_features(self, factors: Weight) -> Function:
        """Multiplies each feature by its own factor."""

    @abstractmethod
    def multiply(self, left: Tensor, right: Tensor) -> Tensor:
        """`right` may be a single column, with a factor for each row."""

    @abstractmethod
    def add(self, left: Tensor, right: Tensor) -> Tensor: ...

    @abstractmethod
    def split(self, tensor: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
        """Consecutive runs of features."""

    @abstractmethod
    def join_heads(self, tensors: Sequence[Tensor], heads: int) -> Tensor:
        """Each head's features from one tensor after another, and then the next head's."""

    @abstractmethod
    def select(self, tensor: Tensor, rows: Ints) -> Tensor: ...

    @abstractmethod
    def to_float(self, tensor: Tensor) -> Any:
        """As a float32 array of the kind that the backend's `Arrays` work on."""

    # What follows is for images, whose shapes and values no batch describes.

    def immediately(self, max_rows: int) -> Callable[[], AbstractContextManager[object]]:
        """Gives scopes in which operations run as they are called. Tensors last from one such scope to the next."""
        return nullcontext

    @abstractmethod
    def upload(self, array: Weight) -> Tensor:
        """Like `download`, `join_rows` and `full_attention`, it works only `immediately`."""

    @abstractmethod
    def download(self, tensor: Tensor) -> Weight:
        """In float32."""

    def wait_for(self, tensor: Tensor) -> None:  # noqa: B027
        """Returns once the device has computed it."""

    @abstractmethod
    def join_rows(self, tensor: Tensor, count: int) -> Tensor:
        """Each `count` rows, side by side as one."""

    @abstractmethod
    def turn(self, queries: Tensor, keys: Tensor, angles: Tensor, head_size: int) -> tuple[Tensor, Tensor]:
        """As `rotary`, where `angles` has each token's own row of a table."""

    @abstractmethod
    def full_attention(self, shape: AttentionShape, keys: Sequence[Tensor], values: Sequence[Tensor]) -> Function:
        """Attention to all these keys and values, which come in pieces. It takes any of the queries."""
