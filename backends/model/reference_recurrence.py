"""The recurrences in NumPy, a token at a time."""

import math
from abc import ABC, abstractmethod

import numpy as np

from ..batch import Batch, Ints
from ..kv import Rows
from ..machine import host
from .operands import Tensor
from .recurrence import L2_EPS, Convolution, Decay, DeltaRule, Recurrence, RecurrenceSpec, ScanShape, SelectiveScan
from .stores import Reading, at_hand


def numpy_recurrence(spec: RecurrenceSpec) -> Recurrence:
    if isinstance(spec, Convolution):
        return _Convolution(spec)
    return _DeltaRule(spec) if isinstance(spec, DeltaRule) else _SelectiveScan(spec)


class _TokenByToken(ABC):
    stored_dtype = "float32"

    def __init__(self, *state_shape: int) -> None:
        self._state_shape = state_shape
        self.state_bytes = 4 * math.prod(state_shape)

    def allocate(self, states: int) -> None:
        self._states = host.untouched((states, *self._state_shape), np.float32)

    def start_read(self, states: Ints) -> Reading:
        return at_hand(self._states[states])

    def write(self, states: Ints, rows: Rows) -> None:
        self._states[states] = rows.reshape(len(states), *self._state_shape)

    def __call__(self, step: Batch, *inputs: Tensor) -> Tensor:
        outputs = []
        for index, (source, target) in enumerate(zip(step.state_sources, step.state_targets, strict=True)):
            state = self._states[source]
            for row in range(step.starts[index], step.starts[index + 1]):
                state, output = self.advance(state, [tensor[row] for tensor in inputs])
                outputs.append(output.ravel())
            self._states[target] = state
        return np.stack(outputs)

    @abstractmethod
    def advance(self, state: Tensor, inputs: list[Tensor]) -> tuple[Tensor, Tensor]:
        """The next state and the output, for one token."""


class _Convolution(_TokenByToken):
    def __init__(self, spec: Convolution) -> None:
        super().__init__(*spec.weight[1:].shape)
        self._spec = spec

    def advance(self, state: Tensor, inputs: list[Tensor]) -> tuple[Tensor, Tensor]:
        window = np.vstack([state, *inputs])
        total = (window * self._spec.weight).sum(axis=0) + self._spec.bias
        return window[1:], total * _sigmoid(total) if self._spec.silu else total


class _DeltaRule(_TokenByToken):
    def __init__(self, spec: DeltaRule) -> None:
        super().__init__(*spec.shape[1:])
        self._spec = spec

    def advance(self, state: Tensor, inputs: list[Tensor]) -> tuple[Tensor, Tensor]:
        shape, decay = self._spec
        query, key, value, step, strength = inputs
        query, key = _unit(_by_head(query, shape)) * shape.key_size**-0.5, _unit(_by_head(key, shape))
        state = _decayed(state, decay, np.logaddexp(step + decay.bias, 0))
        change = _sigmoid(strength)[:, None] * (value.reshape(shape.heads, -1) - _read(state, key))
        state = state + key[:, :, None] * change[:, None]
        return state, _read(state, query)


class _SelectiveScan(_TokenByToken):
    def __init__(self, spec: SelectiveScan) -> None:
        super().__init__(*spec.shape[1:])
        self._spec = spec

    def advance(self, state: Tensor, inputs: list[Tensor]) -> tuple[Tensor, Tensor]:
        shape, decay, skip, limits = self._spec
        query, key, value, step = inputs
        value, step = value.reshape(shape.heads, -1), np.logaddexp(step + decay.bias, 0).clip(*limits)
        state = _decayed(state, decay, step) + _by_head(key, shape)[:, :, None] * (step[:, None] * value)[:, None]
        return state, _read(state, _by_head(query, shape)) + skip[:, None] * value


def _by_head(vector: Tensor, shape: ScanShape) -> Tensor:
    return vector.reshape(shape.key_heads, -1).repeat(shape.heads // shape.key_heads, axis=0)


def _unit(vectors: Tensor) -> Tensor:
    return vectors / np.sqrt((vectors * vectors).sum(axis=1, keepdims=True) + L2_EPS)


def _decayed(state: Tensor, decay: Decay, step: Tensor) -> Tensor:
    return state * np.exp(-decay.rates * step)[:, None, None]


def _read(state: Tensor, vectors: Tensor) -> Tensor:
    return (vectors[:, None] @ state)[:, 0]


def _sigmoid(tensor: Tensor) -> Tensor:
    return (1 + np.tanh(tensor / 2)) / 2
