"""Holds any backend's convolutions and scans to the NumPy ones, at sizes and on inputs that no tiny checkpoint has."""

import math
from dataclasses import replace

import numpy as np

from slotserve.backends.model.recurrence import Convolution, Decay, DeltaRule, ScanShape, SelectiveScan
from slotserve.backends.model.reference import NumpyOps
from slotserve.backends.runtime.synthetic import trial_batch

KINDS = ("convolution", "long convolution", "delta rule", "delta rule on one token repeated", "selective scan")
STATES = 6
# Each step's chunks, sources and targets. The second leaves a snapshot in state 1, from which two go on in the third.
STEPS = [
    ([(0, 150), (0, 2), (0, 131)], [0, 0, 0], [1, 2, 3]),
    ([(150, 40), (2, 1), (131, 3)], [1, 2, 3], [4, 2, 3]),
    ([(150, 1), (190, 1), (150, 64)], [1, 4, 1], [5, 4, 2]),
    ([(151, 1), (0, 1), (214, 1)], [5, 0, 2], [5, 3, 2]),
]


def make_case(kind, shape=ScanShape(key_heads=2, heads=6, key_size=20, value_size=37), channels=533):  # noqa: B008
    """A spec, the widths of its inputs, and a function that gives so many rows of them."""
    rng = np.random.default_rng(0)

    def normal(*size):
        return rng.standard_normal(size, np.float32)

    widths = [shape.key_heads * shape.key_size] * 2 + [shape.heads * shape.value_size, shape.heads]
    decay = Decay(np.geomspace(1e-3, 60, shape.heads, dtype=np.float32), normal(shape.heads))
    if "convolution" in kind:
        taps = 7 if "long" in kind else 4
        spec, widths = Convolution(normal(taps, channels), normal(channels), silu=taps == 4), [channels]
    elif "delta" in kind:
        spec, widths = DeltaRule(shape, decay), [*widths, shape.heads]
    else:
        spec = SelectiveScan(shape, decay, normal(shape.heads), (0.1, math.inf if shape.heads % 3 else 2.0))
    if "repeated" in kind:  # equal keys with strengths near 1 are the worst case for a chunked form
        row = normal(1, sum(widths))
        row[:, -shape.heads :] = 5
        return spec, widths, lambda rows: row + normal(rows, sum(widths)) / 100
    return spec, widths, lambda rows: normal(rows, sum(widths))


def assert_recurrence_matches(ops, run, kind, *, tolerance=1e-4, **sizes):
    """`run` takes the op, the batch, its inputs side by side and their widths, and gives a NumPy array."""
    spec, widths, inputs = make_case(kind, **sizes)
    reference = NumpyOps()
    ours, theirs = ops.recurrence(spec), reference.recurrence(spec)
    ours.allocate(STATES)
    theirs.allocate(STATES)
    for chunks, sources, targets in STEPS:
        states = {"state_sources": np.array(sources, np.int32), "state_targets": np.array(targets, np.int32)}
        batch = replace(trial_batch(chunks, ops.block_size), **states)
        fused = inputs(len(batch.tokens)).astype(ops.precision).astype(np.float32)  # so both sides get the same
        expected = theirs(batch, *reference.split(fused, widths))
        assert expected.dtype == np.float32
        result = run(ours, batch, fused, widths)
        np.testing.assert_allclose(result, expected, atol=tolerance * np.abs(expected).max(), rtol=0)


def eagerly(ops, download):
    """A `run` for `EagerOps`."""
    return lambda op, batch, fused, widths: download(op(ops.prepare(batch), *ops.split(ops.weight(fused), widths)))
