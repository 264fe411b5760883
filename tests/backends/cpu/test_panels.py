"""The kernels for panels of floats and of int8, against exact products."""

import numpy as np
import pytest

from slotserve.backends.cpu.library import Library, bfloat16_level, built_levels
from slotserve.backends.cpu.ops import KernelOps
from slotserve.backends.cpu.panels import Format, Packer
from slotserve.backends.cpu.program import Program

every_level = pytest.mark.parametrize("level", built_levels())


def project(level, paired, weight, rows, threads=2):
    library = Library(bfloat16_level(level) if paired is Format.BFLOAT16_PAIRS else level, threads)
    ops = KernelOps(library, Packer(library, None, paired), Format.FLOAT32, "float32")
    linear, ops.program = ops.linear(weight), Program(library, len(rows))
    given = ops.program.matrix(np.array([len(rows)]), rows.shape[1])
    result = linear(given)
    given.values()[:] = rows
    ops.program.run()
    return result.values().copy()


@every_level
@pytest.mark.parametrize("paired", [None, Format.INT8, Format.BFLOAT16_PAIRS])
def test_no_count_of_rows_outputs_or_threads_changes_a_bit(level, paired):
    """Each count of rows has its own tile, and a few rows take one to four panels at once."""
    rng = np.random.default_rng(0)
    weight, rows = rng.standard_normal((450, 300), np.float32), rng.standard_normal((26, 300), np.float32)
    whole = project(level, paired, weight, rows, threads=1)
    assert np.linalg.norm(whole - rows @ weight.T) / np.linalg.norm(whole) < 0.015
    for count in [*range(1, 26), *[1, 2, 3, 4] * 8]:
        outputs, threads = int(rng.integers(1, 450)), int(rng.integers(1, 6))
        part = project(level, paired, weight[:outputs], rows[:count], threads)
        np.testing.assert_array_equal(part, whole[:count, :outputs])


def test_int8_is_near_the_exact_product_and_the_same_on_every_level():
    rng = np.random.default_rng(0)
    weight, rows = rng.standard_normal((45, 331), np.float32), rng.standard_normal((14, 331), np.float32)
    rows[:, 40] *= 1000  # an outlier must cost only its own group its precision
    weight[:, 40] = 0
    rows[:, 32:40] = rows[:, 41:64] = 0
    results = [project(level, Format.INT8, weight, rows) for level in built_levels()]
    assert np.linalg.norm(results[0] - rows @ weight.T) / np.linalg.norm(rows @ weight.T) < 0.015
    for result in results:
        np.testing.assert_allclose(result, results[0], atol=1e-4)


@every_level
def test_int8_sums_cannot_overflow_and_a_bad_row_harms_no_other(level):
    """Weights that equal the inputs, or their negation, give the largest sums that the norms allow."""
    rng = np.random.default_rng(0)
    rows = (rng.choice([-1, 1, 1], (300, 64)) * (rng.random((300, 64)) < np.linspace(0.03, 1.2, 300)[:, None])).astype(
        np.float32
    )
    rows = np.concatenate([rows, np.abs(rows), -np.abs(rows), np.zeros((3, 64), np.float32)])
    weight = rows.copy()
    rows[-2, 5], rows[-1, 9] = np.nan, np.inf
    result = project(level, Format.INT8, weight, rows)
    np.testing.assert_allclose(result[:-2], rows[:-2] @ weight.T, rtol=0.03, atol=0.3)
    assert np.isnan(result[-2:]).all()
    assert (project(level, Format.INT8, np.ones((1, 64), np.float32), np.full((1, 64), 1e-23, np.float32)) >= 0).all()
