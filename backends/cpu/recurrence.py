"""The recurrences, as calls to recurrence.c."""

import math
from typing import Protocol

import numpy as np

from ..batch import Ints
from ..kv import Rows
from ..model import Function, Weight
from ..model.recurrence import L2_EPS, Convolution, DeltaRule, SelectiveScan
from ..model.stores import Reading, at_hand
from .cache import CacheMemory
from .library import Library
from .panels import padded
from .program import NO_MATRIX, KernelStep, Matrix, Program

STATE_KERNELS = ("convolve", "scan")  # those that write states

_STRIP = 32  # a scan's state is padded to whole strips of columns, and no instruction level has wider ones
_CACHE_LINE = 64


class _Recorder(Protocol):
    """What is used here of `KernelOps`."""

    library: Library
    program: Program
    states: CacheMemory

    def norm(self, weight: Weight, eps: float) -> Function: ...


class _Recurrence:
    stored_dtype = "float32"

    def __init__(self, ops: _Recorder, state_size: int) -> None:
        self._ops = ops
        self._state_size = state_size
        self.state_bytes = padded(4 * state_size, _CACHE_LINE)
        self._columns = ops.states.reserve(self.state_bytes)

    def allocate(self, states: int) -> None:
        pages = self._ops.states.pages(states)[:, self._columns]
        self._states = (pages, pages.strides[0])
        self._table = pages.view(np.float32)[:, : self._state_size]


class KernelConvolution(_Recurrence):
    def __init__(self, ops: _Recorder, spec: Convolution) -> None:
        super().__init__(ops, spec.weight[1:].size)
        self._arguments = (np.ascontiguousarray(spec.weight), spec.bias, len(spec.weight), spec.silu)

    def start_read(self, states: Ints) -> Reading:
        return at_hand(self._table[states])

    def write(self, states: Ints, rows: Rows) -> None:
        self._table[states] = rows

    def __call__(self, step: KernelStep, *inputs: Matrix) -> Matrix:
        (tensor,) = inputs
        out = self._ops.program.matrix(tensor.rows, tensor.width)
        self._ops.program.record("convolve", step.struct, tensor, self._arguments, self._states, out)
        return out


class KernelScan(_Recurrence):
    def __init__(self, ops: _Recorder, spec: DeltaRule | SelectiveScan) -> None:
        _, heads, key_size, value_size = spec.shape
        super().__init__(ops, heads * key_size * padded(value_size, _STRIP))
        self._spec = spec
        # An RMS norm gives a vector the length `key_size ** 0.5`.
        self._query_norm, self._key_norm = (
            ops.norm(np.full(key_size, key_size**power, np.float32), L2_EPS / key_size) for power in (-1.0, -0.5)
        )

    def start_read(self, states: Ints) -> Reading:
        _, heads, key_size, value_size = self._spec.shape
        return at_hand(self._strips()[states].reshape(len(states), heads, key_size, -1)[..., :value_size])

    def write(self, states: Ints, rows: Rows) -> None:
        strips, value_size = self._strips(), self._spec.shape.value_size
        columns = np.pad(rows.reshape(-1, value_size), ((0, 0), (0, -value_size % strips.shape[-1])))
        strips[states] = columns.reshape(-1, *strips.shape[1:])

    def _strips(self) -> Rows:
        """A view of `[states, heads, key features, strips, columns]`."""
        _, heads, key_size, value_size = self._spec.shape
        strip = max(self._ops.library.panel, 16)  # `STRIP` in recurrence.c
        used = self._table[:, : heads * key_size * padded(value_size, strip)]
        return used.reshape(len(used), heads, -1, key_size, strip).swapaxes(2, 3)

    def __call__(self, step: KernelStep, *inputs: Matrix) -> Matrix:
        spec, program = self._spec, self._ops.program
        queries, keys, values, steps, *strengths = inputs
        gates = program.matrix(values.rows, 2 * spec.shape.heads)
        if isinstance(spec, DeltaRule):
            queries, keys, skip = self._query_norm(queries), self._key_norm(keys), None
            program.record("scan_gates", steps, *strengths, spec.decay, 0.0, math.inf, gates)
        else:
            skip = spec.skip
            program.record("scan_gates", steps, NO_MATRIX, spec.decay, *map(float, spec.step_limits), gates)
        out = program.matrix(values.rows, values.width)
        program.record("scan", step.struct, queries, keys, values, gates, spec.shape, skip, self._states, out)
        return out
