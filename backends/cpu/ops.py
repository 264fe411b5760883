"""`Ops` that record calls to the C kernels."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..batch import Batch, Ints
from ..errors import StartupError
from ..machine import host
from ..model import (
    Activation,
    Attention,
    AttentionShape,
    Embedding,
    Experts,
    ExpertWeights,
    Function,
    LookupKey,
    Ops,
    Rotary,
    RotaryShape,
    Router,
    Routing,
    Weight,
)
from .cache import CacheMemory
from .library import Library
from .panels import Format, Packer, Panels, padded
from .program import Matrix, Program

_SIGMOID_TERMS: dict[Activation, tuple[float, float]] = {  # `linear` and `cubic` of `Gate` in rowwise.c
    "silu": (1.0, 0.0),
    "gelu_tanh": (math.sqrt(8 / math.pi), math.sqrt(8 / math.pi) * 0.044715),
}
_NO_MATRIX = (None,) * len(Matrix._fields)
_PARTIAL_BYTES = 128 * 2**20  # for `Partial` of attention.c; little of it is ever touched


class KernelStep:
    """`Step` of kernel.h. Programs hold its address, and `KernelOps.prepare` refills it."""

    def __init__(self) -> None:
        self.struct = np.zeros(8, np.int64)
        self.rows = np.zeros(1, np.int64)

    def fill(self, batch: Batch) -> None:
        arrays = (
            batch.tokens,
            batch.positions,
            batch.token_adapters,
            batch.starts,
            batch.token_sequences,
            batch.block_tables,
        )
        self._arrays = [np.ascontiguousarray(array, np.int32) for array in arrays]
        self.struct[:] = (*batch.block_tables.shape[1:], *(array.ctypes.data for array in self._arrays))
        self.rows[0] = len(batch.tokens)


class KernelOps(Ops):
    """Tensors are `Matrix` placeholders, and each operation adds its calls to `program`."""

    cache_share = 0.5
    step_overhead_tokens = 6
    program: Program

    def __init__(self, library: Library, packer: Packer, cache_format: Format, precision: str) -> None:
        self.library = library
        self._packer = packer
        self.cache_format = cache_format
        self.precision = precision
        self.block_size = library.block_size
        self.step = KernelStep()
        self.caches: dict[int, CacheMemory] = defaultdict(CacheMemory)  # by cache group
        self.partials = host.untouched((_PARTIAL_BYTES,), np.uint8)

    @contextmanager
    def recording(self, owner: object, max_rows: int) -> Iterator[Program]:
        """Records the scope's operations in a new program, which keeps `owner` and so the weights that they use."""
        self.program = Program(self.library, max_rows, owner)
        try:
            yield self.program
        finally:
            del self.program

    @property
    def weight_dtype(self) -> str:
        return self._packer.weight_dtype

    def free_memory(self) -> int:
        return host.free_memory()

    def prepare(self, batch: Batch) -> KernelStep:
        self.step.fill(batch)
        return self.step

    def embedding(self, weight: Weight, scale: float) -> Embedding:
        return _Embedding(self, self._packer.pack(weight), float(scale))

    def lookup(self, table: Weight, by: LookupKey) -> Callable[[KernelStep], Matrix]:
        return _Embedding(self, self._packer.pack_exactly(table), 1.0, by)

    def linear(self, weight: Weight, bias: Weight | None = None) -> Function:
        panels = self._packer.pack(weight)
        offsets = None if bias is None else np.pad(bias.astype(np.float32), (0, self.library.panel))
        return lambda tensor: self.project(tensor, panels, offsets)

    def exact_linear(self, weight: Weight) -> Function:
        panels = self._packer.pack_exactly(weight)
        return lambda tensor: self.project(tensor, panels)

    def project(self, tensor: Matrix, panels: Panels, bias: NDArray[np.float32] | None = None) -> Matrix:
        tiles = self.program.matrix(tensor.rows, tensor.width)
        out = self.program.matrix(tensor.rows, panels.outputs)
        self.program.record("tile_rows", tensor, panels, tiles.data)
        self.program.record("matmul", tiles.data, panels, bias, out)
        return out

    def norm(self, weight: Weight, eps: float) -> Function:
        return lambda tensor: self._result("norm", tensor, tensor, weight, None, len(weight), float(eps))

    def layer_norm(self, weight: Weight, bias: Weight, eps: float) -> Function:
        return lambda tensor: self._result("norm", tensor, tensor, weight, bias, len(weight), float(eps))

    def rotary(self, table: Weight, shape: RotaryShape) -> Rotary:
        def turn(queries: Matrix, keys: Matrix, step: KernelStep) -> tuple[Matrix, Matrix]:
            self.program.record("rotate", step.struct, table, table.shape[1] // 2, shape.head_size, queries, keys)
            return queries, keys

        return turn

    def attention(self, shape: AttentionShape) -> Attention:
        if shape.head_size > self.library.max_head_size:
            raise StartupError(
                f"head_dim is {shape.head_size}; the cpu kernels take up to {self.library.max_head_size}"
            )
        return _Attention(self, shape)

    def router(self, routing: Routing) -> Router:
        """The result has a column for each expert: its share, or a negative number where it is not chosen."""
        return lambda logits: self._result("route", logits, logits, routing.per_token, routing.normalise)

    def experts(self, weights: ExpertWeights, activation: Activation) -> Experts:
        gate = self.gate(activation, weights.down.shape[2])
        mlps = [
            (self.linear(gate_up), self.linear(down))
            for gate_up, down in zip(weights.gate_up, weights.down, strict=True)
        ]
        held = weights.held

        def mix(hidden: Matrix, shares: Matrix) -> Matrix:
            program = self.program
            total = self._result("clear", hidden)
            own = program.matrix(program.row_count(), hidden.width)
            for expert, (gate_up, down) in zip(held, mlps, strict=True):
                program.record("gather", shares.columns(expert, 1), hidden, own)
                program.record("scatter", shares.columns(expert, 1), total, down(gate(gate_up(own))))
            return total

        return mix

    def gate(self, activation: Activation, width: int) -> Function:
        if activation not in _SIGMOID_TERMS:
            return super().gate(activation, width)

        def gated(gate_up: Matrix) -> Matrix:
            gate, up = self.split(gate_up, (width, width))
            return self._result("gate", gate, gate, up, *_SIGMOID_TERMS[activation])

        return gated

    def activate(self, tensor: Matrix, activation: Activation) -> Matrix:
        if activation == "gelu":
            return self._result("gelu", tensor, tensor)
        return self._result("gate", tensor, tensor, _NO_MATRIX, *_SIGMOID_TERMS[activation])

    def scale(self, tensor: Matrix, factor: float) -> Matrix:
        return self._result("scale", tensor, tensor, float(factor))

    def multiply(self, left: Matrix, right: Matrix) -> Matrix:
        return self._result("combine", left, left, right, True)

    def add(self, left: Matrix, right: Matrix) -> Matrix:
        return self._result("combine", left, left, right, False)

    def split(self, tensor: Matrix, widths: Sequence[int]) -> list[Matrix]:
        return [tensor.columns(end - width, width) for width, end in zip(widths, accumulate(widths), strict=True)]

    def select(self, tensor: Matrix, rows: Ints) -> NDArray[np.float32]:
        return tensor.values()[rows]

    def to_float(self, tensor: Matrix) -> Any:
        return tensor.values()

    def _result(self, kernel: str, like: Matrix, *arguments: Any) -> Matrix:
        out = self.program.matrix(like.rows, like.width)
        self.program.record(kernel, *arguments, out)
        return out


@dataclass(frozen=True)
class _Embedding:
    ops: KernelOps
    table: Panels
    scale: float
    by: str = "tokens"

    def __call__(self, step: KernelStep) -> Matrix:
        out = self.ops.program.matrix(step.rows, self.table.inputs)
        self.ops.program.record(
            "embed", step.struct, ("tokens", "positions", "adapters").index(self.by), self.table, self.scale, out
        )
        return out

    def as_head(self) -> Function:
        return lambda tensor: self.ops.project(tensor, self.table)


class _Attention:
    def __init__(self, ops: KernelOps, shape: AttentionShape) -> None:
        self._ops = ops
        self._shape = shape
        self._memory = ops.caches[shape.group]
        features = shape.kv_heads * padded(shape.head_size, ops.library.chunk)
        self.block_bytes = 2 * ops.block_size * features * (2 if ops.cache_format is Format.FLOAT16 else 4)
        self._columns = self._memory.reserve(self.block_bytes)

    def allocate(self, blocks: int) -> None:
        self._pages = self._memory.pages(blocks)[:, self._columns]

    def copy_blocks(self, sources: Ints, targets: Ints) -> None:
        self._pages[targets] = self._pages[sources]

    def __call__(self, queries: Matrix, keys: Matrix, values: Matrix, step: KernelStep) -> Matrix:
        shape = self._shape
        program = self._ops.program
        cache = (
            self._pages,
            self._pages.strides[0],
            shape.kv_heads,
            shape.head_size,
            self._ops.cache_format,
            shape.group,
        )
        mask = (shape.window or 2**31, shape.sink_tokens, shape.causal)
        partials = (self._ops.partials, _PARTIAL_BYTES)
        out = program.matrix(queries.rows, queries.width)
        program.record("store_kv", step.struct, keys, values, cache)
        program.record("attend", step.struct, queries, cache, float(shape.scale), mask, partials, out)
        return out
