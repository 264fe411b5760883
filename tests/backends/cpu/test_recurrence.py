"""The kernels for convolutions and scans."""

from functools import partial

import numpy as np
import pytest

from slotserve.backends.cpu.library import Library, built_levels
from slotserve.backends.cpu.ops import KernelOps
from slotserve.backends.cpu.panels import Format, Packer
from slotserve.backends.runtime.synthetic import trial_batch
from tests.support.recurrences import KINDS, assert_recurrence_matches, make_case

LENGTH = 300


def kernel_ops(level, threads):
    library = Library(level, threads)
    return KernelOps(library, Packer(library, None), Format.FLOAT32, "float32")


def run(ops, recurrence, batch, fused, widths):
    with ops.recording(None, LENGTH) as program:
        given = program.matrix(ops.step.rows, fused.shape[1])
        out = recurrence(ops.step, *ops.split(given, widths))
    ops.prepare(batch)
    given.values()[:] = fused
    program.run()
    np.testing.assert_array_equal(given.values(), fused)
    return out.values().copy()


@pytest.mark.parametrize("level", built_levels())
@pytest.mark.parametrize("kind", KINDS)
def test_they_match_numpy_and_no_split_changes_a_bit(level, kind):
    ops = kernel_ops(level, 3)
    assert_recurrence_matches(ops, partial(run, ops), kind)

    spec, widths, inputs = make_case(kind)
    fused = inputs(LENGTH)

    def in_steps(threads, cuts):
        ops = kernel_ops(level, threads)
        recurrence = ops.recurrence(spec)
        recurrence.allocate(2)
        spans = zip([0, *cuts], [*cuts, LENGTH], strict=True)
        return np.concatenate(
            [run(ops, recurrence, trial_batch([(at, end - at)], 32), fused[at:end], widths) for at, end in spans]
        )

    cuts = np.cumsum(np.random.default_rng(0).choice([1, 1, 2, 3, 9, 60], LENGTH))
    np.testing.assert_array_equal(in_steps(5, cuts[cuts < LENGTH]), in_steps(1, []))
