"""The recurrences, as calls to recurrence.c."""

import math
from typing import Protocol

import numpy as np

from ..model import Function, Weight
from ..model.recurrence import L2_EPS, Convolution, DeltaRule, SelectiveScan
from .cache import CacheMemory
from .panels import padded
from .program import NO_MATRIX, KernelStep, Matrix, Program

STATE_KERNELS = ("convolve", "scan")  # those that write states

_STRIP = 32  # a scan's state is padded to whole strips of columns, and no instruction level has wider ones
_CACHE_LINE = 64


class _Recorder(Protocol):
    """What is used here of `KernelOps`."""

    program: Program
    states: CacheMemory

    def norm(self, weight: Weight, eps: float) -> Function: ...


class _Recurrence:
    def __init__(self, ops: _Recorder, state_size: int) -> None:
        self._ops = ops
        self.state_bytes = padded(4 * state_size, _CACHE_LINE)
        self._columns = ops.states.reserve(self.state_bytes)

    def allocate(self, states: int) -> None:
        pages = self._ops.states.pages(states)[:, self._columns]
        self._states = (pages, pages.strides[0])


class KernelConvolution(_Recurrence):
    def __init__(self, ops: _Recorder, spec: Convolution) -> None:
        super().__init__(ops, spec.weight[1:].size)
        self._arguments = (np.ascontiguousarray(spec.weight), spec.bias, len(spec.weight), spec.silu)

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
