"""`Ops` in plain NumPy and float32: the reference for every self-check, and the fallback without C kernels."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..batch import Batch, Ints
from ..checkpoint import Weight
from ..kv import Rows
from ..machine import host
from .eager import EagerOps
from .operands import Activation, AttentionShape, Function, RotaryShape, Tensor
from .ops import Attention, Embedding, LookupKey, Rotary
from .recurrence import Recurrence, RecurrenceSpec
from .reference_recurrence import numpy_recurrence
from .stores import Reading, at_hand


class NumpyOps(EagerOps):
    cache_share = 0.5
    in_host_memory = True
    step_overhead_tokens = 6

    def __init__(self, block_size: int = 16) -> None:
        self.block_size = block_size

    def free_memory(self) -> int:
        return host.free_memory()

    def prepare(self, batch: Batch) -> Batch:
        return batch

    def embedding(self, weight: Weight, scale: float) -> Embedding:
        return _Embedding(weight.astype(np.float32), scale)

    def lookup(self, table: Weight, by: LookupKey) -> Callable[[Batch], Tensor]:
        return lambda batch: table[batch.keys_by(by)]

    def weight(self, weight: Weight) -> Tensor:
        return weight.astype(np.float32)

    def constant(self, array: NDArray[Any]) -> Tensor:
        return array

    def product(self, matrix: Tensor, bias: Tensor | None = None) -> Function:
        offset = np.float32(0) if bias is None else bias
        return lambda tensor: tensor @ matrix.T + offset

    def norm(self, weight: Weight, eps: float) -> Function:
        def normalise(tensor: Tensor) -> Tensor:
            runs = tensor.reshape(len(tensor), -1, len(weight))
            return (runs / np.sqrt(np.mean(runs * runs, axis=-1, keepdims=True) + eps) * weight).reshape(tensor.shape)

        return normalise

    def layer_norm(self, weight: Weight, bias: Weight, eps: float) -> Function:
        scale = self.norm(weight, eps)
        return lambda tensor: scale(tensor - tensor.mean(axis=1, keepdims=True)) + bias

    def rotary(self, table: Weight, shape: RotaryShape) -> Rotary:
        pairs = table.shape[1] // 2
        head_size = shape.head_size

        def turn(tensor: Tensor, batch: Batch) -> Tensor:
            cos, sin = np.split(table[batch.positions][:, None], 2, axis=-1)
            first, second, rest = np.split(tensor.reshape(len(tensor), -1, head_size), [pairs, 2 * pairs], axis=-1)
            turned = [first * cos - second * sin, second * cos + first * sin, rest]
            return np.concatenate(turned, axis=-1).reshape(tensor.shape)

        return lambda queries, keys, batch: (turn(queries, batch), turn(keys, batch))

    def attention(self, shape: AttentionShape) -> Attention:
        return _Attention(shape, self.block_size)

    def attend_to_all(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        return _softmax(queries @ keys.swapaxes(1, 2) * np.float32(scale)) @ values

    def recurrence(self, spec: RecurrenceSpec) -> Recurrence:
        return numpy_recurrence(spec)

    def activate(self, tensor: Tensor, activation: Activation) -> Tensor:
        if activation == "tanh":
            return np.tanh(tensor)
        if activation == "sigmoid":
            return (1 + np.tanh(tensor / 2)) / 2
        if activation == "gelu":
            return tensor * (1 + np.vectorize(math.erf, [np.float32])(tensor * 0.5**0.5)) / 2
        # The others are x * sigmoid(f(x)), and sigmoid(2y) is (1 + tanh(y)) / 2, which cannot overflow.
        if activation == "silu":
            half = tensor / 2
        else:
            half = (2 / np.pi) ** 0.5 * (tensor + 0.044715 * tensor * tensor * tensor)
        return tensor * (1 + np.tanh(half)) / 2

    def softmax(self, tensor: Tensor) -> Tensor:
        return _softmax(tensor)

    def top_columns(self, tensor: Tensor, count: int) -> Tensor:
        return np.argsort(-tensor, axis=1, kind="stable")[:, :count]

    def take_columns(self, tensor: Tensor, columns: Tensor) -> Tensor:
        return np.take_along_axis(tensor, columns, axis=1)

    def concatenate(self, tensors: list[Tensor], axis: int = 0) -> Tensor:
        return np.concatenate(tensors, axis)

    def transposed(self, tensor: Tensor) -> Tensor:
        return tensor.swapaxes(0, 1)

    def zeros_like(self, tensor: Tensor) -> Tensor:
        return np.zeros_like(tensor)

    def cast(self, tensor: Tensor, like: Tensor) -> Tensor:
        return tensor

    def to_host(self, tensor: Tensor) -> NDArray[Any]:
        return np.asarray(tensor)

    def split(self, tensor: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
        return np.split(tensor, np.cumsum(widths)[:-1], axis=1)

    def select(self, tensor: Tensor, rows: Ints) -> Tensor:
        return tensor[rows]

    def to_float(self, tensor: Tensor) -> Any:
        return tensor


@dataclass(frozen=True)
class _Embedding:
    table: Weight
    scale: float

    def __call__(self, step: Batch) -> Tensor:
        return self.table[step.tokens] * np.float32(self.scale)

    def as_head(self) -> Function:
        return lambda tensor: tensor @ self.table.T


class _Attention:
    stored_dtype = "float32"

    def __init__(self, shape: AttentionShape, block_size: int) -> None:
        self._shape = shape
        self._block_size = block_size
        self._biases = np.array(shape.offset_biases, np.float32)
        self.block_bytes = block_size * shape.cached_features * 4

    def allocate(self, blocks: int) -> None:
        shape = self._shape
        size = (1 if shape.value_size else 2, blocks * self._block_size, shape.kv_heads, shape.head_size)
        self._caches = host.untouched(size, np.float32)
        self._keys, self._values = self._caches[0], self._caches[-1, ..., -shape.output_size :]

    def copy_blocks(self, sources: Ints, targets: Ints) -> None:
        for cache in self._caches:
            blocks = cache.reshape(-1, self._block_size, *cache.shape[1:])
            blocks[targets] = blocks[sources]

    def start_read(self, blocks: Ints) -> Reading:
        return at_hand(self._by_block()[blocks])

    def write(self, blocks: Ints, rows: Rows) -> None:
        cache = self._by_block()
        cache[blocks] = rows.reshape(-1, *cache.shape[1:])

    def _by_block(self) -> Rows:
        """A view of `[blocks, tokens, keys and values, features]`."""
        parts, _, heads, size = self._caches.shape
        return self._caches.reshape(parts, -1, self._block_size, heads * size).transpose(1, 2, 0, 3)

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, step: Batch) -> Tensor:
        shape = self._shape
        size = self._block_size
        entries = step.cache_entries(shape.group, size)
        for cache, fresh in zip(self._caches, (keys, values), strict=False):
            if fresh is not None:
                cache[entries] = fresh.reshape(len(fresh), shape.kv_heads, -1)
        sinks = np.array(shape.sink_logits or [-np.inf] * shape.heads, np.float32).reshape(shape.kv_heads, -1, 1, 1)
        outputs = []
        for table, start, end in zip(step.block_tables[shape.group], step.starts, step.starts[1:], strict=False):
            positions = step.positions[start:end]
            visible = shape.sees(
                positions[:, None], np.arange(positions[-1] + 1), step.last_seen_in(shape.group)[start:end, None]
            )
            seen = np.flatnonzero(visible.any(axis=0))
            entries = table[seen // size] * size + seen % size
            grouped = queries[start:end].reshape(end - start, shape.kv_heads, -1, shape.head_size).transpose(1, 2, 0, 3)
            scores = grouped @ self._keys[entries].transpose(1, 2, 0)[:, None] * np.float32(shape.scale)
            if shape.soft_cap:
                scores = np.tanh(scores / shape.soft_cap) * shape.soft_cap
            if shape.offset_biases:
                scores += self._biases[:, shape.bias_columns(positions[:, None], seen)].reshape(scores.shape)
            scores[..., ~visible[:, seen]] = -np.inf
            mixed = _softmax(scores, sinks) @ self._values[entries].transpose(1, 0, 2)[:, None]
            outputs.append(mixed.transpose(2, 0, 1, 3).reshape(end - start, -1))
        return np.concatenate(outputs)


def _softmax(scores: Tensor, sinks: Tensor = -math.inf) -> Tensor:
    """`sinks` are one more score in each row, whose weight is left out."""
    best = np.maximum(scores.max(axis=-1, keepdims=True), sinks)
    weights = np.exp(scores - best)
    return weights / (weights.sum(axis=-1, keepdims=True) + np.exp(sinks - best))
