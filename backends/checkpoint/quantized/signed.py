"""A quantized matrix as vendors' integer operators take it: `weight = (level - zero) * scale`."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .form import Floats, Quantized


class Signed(NamedTuple):
    """Its columns are in the matrix's `input_order`."""

    levels: NDArray[np.int8]  # [outputs, inputs]
    scales: Floats  # [outputs, groups]
    zeros: Floats | None  # likewise; None if all are 0


def signed_bits(matrix: Quantized) -> int | None:
    """Whether its levels fit 4 bits or 8. None if its weights are no such thing, as with FP8 or Q4_K."""
    table = matrix.table
    if matrix.offsets is not None or not np.array_equal(table, np.rint(table)):
        return None
    return next((bits for bits in (4, 8) if np.ptp(table) < 2**bits), None)


def as_signed(matrix: Quantized) -> Signed:
    """For a matrix that has `signed_bits`."""
    bits = signed_bits(matrix)
    assert bits is not None
    table, half = matrix.table, 2 ** (bits - 1)
    shift = 0 if -half <= table.min() and table.max() < half else table.min() + half
    scales = matrix.scales.values(matrix.inputs)
    zeros = np.full_like(scales, -shift)
    if matrix.zeros is not None:
        zeros += matrix.zeros.values.astype(np.float32)
    levels = (table - shift).astype(np.int8)[matrix.unpacked()]
    return Signed(levels, scales, zeros if zeros.any() else None)
