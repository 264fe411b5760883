"""The neutral form in which KV leaves one backend and enters another.

KV is an array of `[tokens, features]` for each cache group. A row has the group's layers in the model's order, and each
layer has all heads' keys, as attention meets them (after rope), and then all heads' values. Latent attention has only
its one key, and a layer that reads another's cache has nothing. So rows do not depend on block size, layout, sharding
or device, and any run of rows can be cut out and joined to others.

A recurrent state is one float32 row, with the layers in order: a convolution's `[taps - 1, channels]`, oldest first,
and a scan's `[heads, key_size, value_size]`.
"""

from collections.abc import Collection
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Rows = NDArray[Any]  # in one of `KV_DTYPES`

# By name, narrowest first. Values are stored as they are, with no scale.
KV_DTYPES: dict[str, np.dtype[Any]] = {
    dtype.name: dtype for dtype in map(np.dtype, (ml_dtypes.float8_e4m3fn, np.float16, ml_dtypes.bfloat16, np.float32))
}


def convert(rows: Rows, dtype: str) -> Rows:
    """Rounds to the nearest value of `dtype`. What lies beyond its range becomes its largest value."""
    target = KV_DTYPES[dtype]
    if rows.dtype == target:
        return rows
    wide = rows.astype(np.float32, copy=False)
    largest = _largest(target)
    return wide if dtype == "float32" else wide.clip(-largest, largest).astype(target)


def common_dtype(dtypes: Collection[str]) -> str:
    """The narrowest that holds each of these exactly."""
    wide = set(dtypes) - {"float8_e4m3fn"} or set(dtypes)
    return wide.pop() if len(wide) == 1 else "float32"


def is_finite(rows: Rows) -> bool:
    """Tests the bits, since NumPy's own test is slow for the narrow types."""
    bits = f"u{rows.itemsize}"
    largest = np.array(_largest(rows.dtype), rows.dtype).view(bits)
    without_sign = np.iinfo(bits).max >> 1
    return bool((rows.view(bits) & without_sign).max(initial=0) <= largest)


def _largest(dtype: np.dtype[Any]) -> float:
    return float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
