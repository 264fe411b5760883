"""`Ops` that record calls to the C kernels."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..batch import Batch, Ints
from ..errors import StartupError
from ..machine import host
from ..model import (
    Attention,
    AttentionShape,
    Embedding,
    ExpertWeights,
    Function,
    LookupKey,
    Mixture,
    Ops,
    Rotary,
    Weight,
)
from ..model.architecture import Activation, Experts
from .cache import CacheMemory
from .library import Library
from .panels import Format, Packer, Panels, padded
from .program import Matrix, Program

_SIGMOID_TERMS: dict[Activation, tuple[float, float]] = {  # `linear` and `cubic` of `Gate` in rowwise.c
    "silu": (1.0, 0.0),
    "gelu_tanh": (math.sqrt(8 / math.pi), math.sqrt(8 / math.pi) * 0.044715),
}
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
    rows_per_overhead = 6
    program: Program

    def __init__(self, library: Library, packer: Packer, cache_format: Format, precision: str) -> None:
        self.library, self._packer, self.cache_format, self.precision = library, packer, cache_format, precision
        self.block_size = library.block_size
        self.step, self.cache = KernelStep(), CacheMemory()
        self.partials = host.untouched((_PARTIAL_BYTES,), np.uint8)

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
        tiles, out = self.program.matrix(tensor.rows, tensor.width), self.program.matrix(tensor.rows, panels.outputs)
        self.program.record("tile_rows", tensor, panels, tiles.data)
        self.program.record("matmul", tiles.data, panels, bias, out)
        return out

    def norm(self, weight: Weight, eps: float) -> Function:
        return lambda tensor: self._result("norm", tensor, tensor, weight, None, len(weight), float(eps))

    def layer_norm(self, weight: Weight, bias: Weight, eps: float) -> Function:
        return lambda tensor: self._result("norm", tensor, tensor, weight, bias, len(weight), float(eps))

    def rotary(self, table: Weight, head_size: int) -> Rotary:
        def turn(queries: Matrix, keys: Matrix, step: KernelStep) -> tuple[Matrix, Matrix]:
            self.program.record("rotate", step.struct, table, table.shape[1] // 2, head_size, queries, keys)
            return queries, keys

        return turn

    def attention(self, shape: AttentionShape) -> Attention:
        if shape.head_size > self.library.max_head_size:
            raise StartupError(
                f"head_dim is {shape.head_size}; the cpu kernels take up to {self.library.max_head_size}"
            )
        return _Attention(self, shape)

    def mixture(self, experts: Experts, weights: Iterable[ExpertWeights], activation: Activation) -> Mixture:
        mlps = [(self.linear(expert.gate_up), self.linear(expert.down)) for expert in weights]

        def mix(hidden: Matrix, router_logits: Matrix) -> Matrix:
            program = self.program
            shares, total = program.matrix(hidden.rows, experts.count), program.matrix(hidden.rows, hidden.width)
            program.record("route", router_logits, experts.per_token, experts.normalise, shares, total)
            own = program.matrix(program.row_count(), hidden.width)
            for index, (gate_up, down) in enumerate(mlps):
                program.record("gather", shares.columns(index, 1), hidden, own)
                program.record("scatter", shares.columns(index, 1), total, down(self.gate(gate_up(own), activation)))
            return total

        return mix

    def gate(self, gate_up: Matrix, activation: Activation) -> Matrix:
        gate, up = self.split(gate_up, [gate_up.width // 2] * 2)
        return self._result("gate", gate, gate, up, *_SIGMOID_TERMS[activation])

    def gelu(self, tensor: Matrix) -> Matrix:
        return self._result("gelu", tensor, tensor)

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
        self._ops, self._shape = ops, shape
        features = shape.kv_heads * padded(shape.head_size, ops.library.chunk)
        self.block_bytes = 2 * ops.block_size * features * (2 if ops.cache_format is Format.FLOAT16 else 4)
        self._columns = ops.cache.reserve(self.block_bytes)

    def allocate(self, blocks: int) -> None:
        self._pages = self._ops.cache.pages(blocks)[:, self._columns]

    def copy_blocks(self, sources: Ints, targets: Ints) -> None:
        self._pages[targets] = self._pages[sources]

    def __call__(self, queries: Matrix, keys: Matrix, values: Matrix, step: KernelStep) -> Matrix:
        shape, program = self._shape, self._ops.program
        cache = (
            self._pages,
            self._pages.strides[0],
            shape.kv_heads,
            shape.head_size,
            self._ops.cache_format,
            shape.group,
        )
        span = (shape.window or 2**31, shape.sinks, shape.causal)
        partials, out = (self._ops.partials, _PARTIAL_BYTES), program.matrix(queries.rows, queries.width)
        program.record("remember", step.struct, keys, values, cache)
        program.record("attend", step.struct, queries, cache, float(shape.scale), span, partials, out)
        return out
