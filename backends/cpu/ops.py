"""`Ops` that record calls to the C kernels."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..batch import Batch, Ints
from ..checkpoint import Matrix as Stored
from ..checkpoint.quantized import Quantized, alike_parts, join
from ..machine import host
from ..model import (
    Activation,
    Attention,
    AttentionShape,
    Embedding,
    Experts,
    ExpertWeights,
    Function,
    Gating,
    LookupKey,
    Ops,
    QuantizedExperts,
    Rotary,
    RotaryShape,
    Router,
    Routing,
    Weight,
)
from ..model.recurrence import Convolution, Recurrence, RecurrenceSpec
from .attention import PARTIAL_BYTES, KernelAttention
from .cache import CacheMemory
from .codes import Codes, CodesPacker, Coding
from .codes_check import CodesCheck
from .immediate import Immediate, full_attention
from .library import Library
from .panels import Format, Packer, Panels, padded
from .program import NO_MATRIX, KernelStep, Matrix, Program
from .recurrence import KernelConvolution, KernelScan

_SIGMOID_TERMS: dict[Activation, tuple[float, float]] = {  # `linear` and `cubic` of `Gate` in rowwise.c
    "silu": (1.0, 0.0),
    "gelu_tanh": (math.sqrt(8 / math.pi), math.sqrt(8 / math.pi) * 0.044715),
}


class KernelOps(Ops):
    """Tensors are `Matrix` placeholders, and each operation adds its calls to `program`."""

    cache_share = 0.5
    in_host_memory = True
    step_overhead_tokens = 6
    tower_rows = 256
    repacks = True
    program: Program

    def __init__(
        self,
        library: Library,
        packer: Packer,
        cache_format: Format,
        precision: str,
        *,
        int4: bool = False,
        widens: bool = False,
    ) -> None:
        """With `int4`, plain matrices are rounded to 4 bits, and `packer` takes only embeddings and heads.

        With `widens`, no quantized matrix stays packed.
        """
        self.library = library
        self._packer = packer
        self._codes = CodesPacker(library, packer)
        self._check = CodesCheck(library)
        self._int4 = int4
        self._widens = widens
        self.cache_format = cache_format
        self.precision = precision
        self.block_size = library.block_size
        self.step = KernelStep()
        self.caches: dict[int, CacheMemory] = defaultdict(CacheMemory)  # by cache group
        self.states = CacheMemory()
        self.partials = host.untouched((PARTIAL_BYTES,), np.uint8)

    def recording(self, owner: object, max_rows: int) -> AbstractContextManager[Program]:
        """Records the scope's operations in a new program, which keeps `owner` and so the weights that they use."""
        return self._using(Program(self.library, max_rows, owner))

    def immediately(self, max_rows: int) -> Callable[[], AbstractContextManager[object]]:
        program = Immediate(self.library, max_rows)
        return lambda: self._using(program)

    @contextmanager
    def _using(self, program: Program) -> Iterator[Program]:
        self.program = program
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

    def quantized_embedding(self, matrix: Stored, scale: float) -> Embedding:
        if isinstance(matrix, Quantized) and (codes := self._keep_packed(matrix)):
            return _Embedding(self, codes, float(scale))
        return super().quantized_embedding(matrix, scale)

    def linear(self, weight: Weight, bias: Weight | None = None) -> Function:
        return self.quantized_linear(weight, bias)

    def quantized_linear(self, matrix: Stored, bias: Weight | None = None) -> Function:
        packed = [self._pack(pieces) for pieces in alike_parts(matrix)]
        return self._product(packed, bias)

    def exact_linear(self, weight: Weight, bias: Weight | None = None) -> Function:
        return self._product([self._packer.pack_exactly(weight)], bias)

    def _product(self, packed: Sequence[Panels | Codes], bias: Weight | None) -> Function:
        offsets = None if bias is None else np.pad(bias.astype(np.float32), (0, self.library.panel))
        return lambda tensor: self.project(tensor, packed, offsets)

    def head_linear(self, weights: Weight) -> Function:
        heads, outputs, inputs = weights.shape
        products = [self.exact_linear(matrix) for matrix in weights]

        def multiply(tensor: Matrix) -> Matrix:
            out = self.program.matrix(tensor.rows, heads * outputs)

            def one_head(head: int) -> None:  # a product writes whole panels, and so cannot write in place
                result = products[head](tensor.columns(head * inputs, inputs))
                self.program.record("copy_heads", result, out.columns(head * outputs, outputs), 1, 0)

            self.program.record_apart(one_head, heads)
            return out

        return multiply

    def output_head(self, weight: Weight) -> Function:
        return self.embedding(weight, 1.0).as_head()

    def project(
        self, tensor: Matrix, packed: Sequence[Panels | Codes], bias: NDArray[np.float32] | None = None
    ) -> Matrix:
        """The product with a matrix whose rows are those of `packed`, one after another."""
        outputs = sum(part.outputs for part in packed)
        tiles = self.program.matrix(tensor.rows, tensor.width)
        # Each part writes whole panels, and the next one overwrites the excess.
        out = self.program.matrix(
            tensor.rows, outputs - packed[-1].outputs + padded(packed[-1].outputs, self.library.panel)
        )
        start = 0
        for part in packed:
            lay_out, multiply = ("codes_inputs", "codes_matmul") if isinstance(part, Codes) else ("tile_rows", "matmul")
            own_bias = None if bias is None else bias[start:]
            self.program.record(lay_out, tensor, part, tiles.data)
            self.program.record(multiply, tiles.data, part, own_bias, out.columns(start, part.outputs))
            start += part.outputs
        return out.columns(0, outputs)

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
        memory = self.caches[shape.group]
        return KernelAttention(shape, self.library, memory, self.cache_format, self.partials, lambda: self.program)

    def router(self, routing: Routing, bias: Weight | None = None, scales: Weight | None = None) -> Router:
        """The result has a column for each expert: its share, or minus infinity where it is not chosen."""
        rule = (routing.per_token, routing.normalise, routing.scores == "sigmoid", routing.groups, routing.kept_groups)

        def route(logits: Matrix) -> Matrix:
            ranks = self.program.matrix(logits.rows, logits.width)
            return self._result("route", logits, logits, rule, bias, scales, ranks)

        return route

    def experts(self, weights: ExpertWeights, activation: Gating) -> Experts:
        return self.quantized_experts(
            QuantizedExperts(list(weights.gate_up), list(weights.down), weights.held, weights.biases), activation
        )

    def quantized_experts(self, weights: QuantizedExperts, activation: Gating) -> Experts:
        gate = self.gate(activation, weights.down[0].shape[1])
        mlps = list(zip(*weights.products(self.quantized_linear), strict=True))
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

    def gate(self, activation: Gating, width: int) -> Function:
        if activation not in _SIGMOID_TERMS:
            return super().gate(activation, width)

        def gated(gate_up: Matrix) -> Matrix:
            gate, up = self.split(gate_up, (width, width))
            return self._result("gate", gate, gate, up, *_SIGMOID_TERMS[activation])

        return gated

    def recurrence(self, spec: RecurrenceSpec) -> Recurrence:
        return KernelConvolution(self, spec) if isinstance(spec, Convolution) else KernelScan(self, spec)

    def activate(self, tensor: Matrix, activation: Activation) -> Matrix:
        if activation in ("sigmoid", "tanh"):
            return self._result("squash", tensor, tensor, activation == "tanh")
        if activation == "gelu":
            return self._result("gelu", tensor, tensor)
        return self._result("gate", tensor, tensor, NO_MATRIX, *_SIGMOID_TERMS[activation])

    def clamp(self, tensor: Matrix, low: float, high: float) -> Matrix:
        return self._result("clamp", tensor, tensor, float(low), float(high))

    def scale(self, tensor: Matrix, factor: float) -> Matrix:
        return self._result("scale", tensor, tensor, float(factor))

    def scale_features(self, factors: Weight) -> Function:
        return lambda tensor: self.multiply(tensor, Matrix(factors, 0, tensor.width, tensor.rows))  # all rows are one

    def multiply(self, left: Matrix, right: Matrix) -> Matrix:
        return self._result("combine", left, left, right, True)

    def add(self, left: Matrix, right: Matrix) -> Matrix:
        return self._result("combine", left, left, right, False)

    def split(self, tensor: Matrix, widths: Sequence[int]) -> list[Matrix]:
        return [tensor.columns(end - width, width) for width, end in zip(widths, accumulate(widths), strict=True)]

    def join_heads(self, tensors: Sequence[Matrix], heads: int) -> Matrix:
        sizes = [tensor.width // heads for tensor in tensors]
        out = self.program.matrix(tensors[0].rows, heads * sum(sizes))
        for tensor, place in zip(tensors, self.split(out, sizes), strict=True):
            self.program.record("copy_heads", tensor, place, heads, sum(sizes))
        return out

    def select(self, tensor: Matrix, rows: Ints) -> NDArray[np.float32]:
        return tensor.values()[rows]

    def to_float(self, tensor: Matrix) -> Any:
        return tensor.values()

    def upload(self, array: Weight) -> Matrix:
        out = self.program.matrix(np.array([len(array)], np.int64), array.shape[1])
        out.values()[:] = array
        return out

    def download(self, tensor: Matrix) -> Weight:
        return tensor.values().copy()

    def join_rows(self, tensor: Matrix, count: int) -> Matrix:
        return self.upload(tensor.values().reshape(-1, count * tensor.width))

    def turn(self, queries: Matrix, keys: Matrix, angles: Matrix, head_size: int) -> tuple[Matrix, Matrix]:
        program = self.program
        table = program.matrix(angles.rows, angles.width)._replace(stride=angles.width)  # a table has no padding
        program.record("copy_heads", angles, table, 1, 0)
        program.record("rotate", program.counting.struct, table.data, angles.width // 2, head_size, queries, keys)
        return queries, keys

    def full_attention(self, shape: AttentionShape, keys: Sequence[Matrix], values: Sequence[Matrix]) -> Function:
        return full_attention(shape, keys, values, self.library, self.partials, self.program)

    def _pack(self, pieces: list[Any]) -> Panels | Codes:
        """One matrix, from a run of `alike_parts`. They are joined first only if the kernels cannot take them apart."""
        is_mixed = len({getattr(piece, "dtype", None) for piece in pieces}) > 1
        if is_mixed or any(piece.shape[0] % self.library.panel for piece in pieces[:-1]):
            pieces = [join(pieces)]
        if isinstance(pieces[0], Quantized) and (codes := self._keep_packed(*pieces)):
            return codes
        weights = map(self.widen, pieces)
        return self._codes.quantize_int4(*weights) if self._int4 else self._packer.pack(*weights)

    def _keep_packed(self, *pieces: Quantized) -> Codes | None:
        """None if it is to be widened, as when the kernels cannot read it, or read it wrongly."""
        codes = None if self._widens else self._codes.pack(*pieces)
        if codes is None or not self._check.passes(pieces[0], codes):
            return None
        if codes.coding is not Coding.E4M3 and not self._int4:
            self.precision = "int8"  # which the inputs are rounded to
        return codes

    def _result(self, kernel: str, like: Matrix, *arguments: Any) -> Matrix:
        out = self.program.matrix(like.rows, like.width)
        self.program.record(kernel, *arguments, out)
        return out


@dataclass(frozen=True)
class _Embedding:
    ops: KernelOps
    table: Panels | Codes
    scale: float
    by: str = "tokens"

    def __call__(self, step: KernelStep) -> Matrix:
        out = self.ops.program.matrix(step.rows, self.table.inputs)
        kernel = "embed_codes" if isinstance(self.table, Codes) else "embed"
        by = ("tokens", "positions", "adapters", "token_types").index(self.by)
        self.ops.program.record(kernel, step.struct, by, self.table, self.scale, out)
        return out

    def as_head(self) -> Function:
        return lambda tensor: self.ops.project(tensor, [self.table])
