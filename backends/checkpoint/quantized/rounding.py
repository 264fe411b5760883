"""`--quantization`: rounds a plain matrix to the quantized form, symmetrically and with no calibration."""

import math

import numpy as np

from .form import Floats, Quantized, Runs, Scales, integers, pack_bits
from .matrix import Weight

_ROUNDED_AT_ONCE = 2**18  # weights, so that the temporaries stay in the processor's cache


def round_to_int8(weight: Weight) -> Quantized:
    """Two's complement codes of -127 to 127, with a float32 scale for each row."""
    outputs, inputs = weight.shape
    codes, scales = np.empty(weight.shape, np.int8), np.empty((outputs, 1), np.float32)
    for rows in _pieces(weight):
        values = weight[rows].astype(np.float32)
        scales[rows] = np.abs(values).max(1, keepdims=True) / 127
        codes[rows] = _levels(values, scales[rows], -127, 127)
    table = integers(8, zero=None)
    return Quantized(inputs=inputs, table=table, codes=codes.view(np.uint8), scales=Scales(Runs(scales, inputs)))


def round_to_int4(weight: Weight, group_size: int) -> Quantized:
    """Levels of -8 to 7, with a float16 scale for each group. Its largest weight takes -8, as in GGUF's Q4_0."""
    outputs, inputs = weight.shape
    size = min(group_size, inputs)
    codes = np.empty((outputs, math.ceil(inputs / 2)), np.uint8)
    scales = np.empty((outputs, math.ceil(inputs / size)), np.float16)
    for rows in _pieces(weight):
        values = np.pad(weight[rows].astype(np.float32), ((0, 0), (0, -inputs % size)))
        groups = values.reshape(len(values), -1, size)
        scales[rows] = np.take_along_axis(groups, np.abs(groups).argmax(2, keepdims=True), 2)[..., 0] / -8
        levels = _levels(groups, scales[rows, :, None].astype(np.float32), -8, 7).reshape(values.shape)
        codes[rows] = pack_bits((levels[:, :inputs] + 8).astype(np.uint8), 4)
    return Quantized(inputs=inputs, table=integers(4, zero=8), codes=codes, scales=Scales(Runs(scales, size)))


def _pieces(weight: Weight) -> list[slice]:
    step = max(1, _ROUNDED_AT_ONCE // weight.shape[1])
    return [slice(first, first + step) for first in range(0, len(weight), step)]


def _levels(values: Floats, scales: Floats, lowest: int, highest: int) -> Floats:
    """Overwrites `values`. A scale that is not finite gets any levels, and by itself spoils the results."""
    with np.errstate(invalid="ignore"):
        values /= np.where(scales == 0, 1, scales)
    np.rint(values, out=values)
    np.fmax(values, lowest, out=values)  # unlike `clip`, it leaves no NaN
    return np.minimum(values, highest, out=values)
