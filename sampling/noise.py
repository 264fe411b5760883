"""Sampling noise as a pure function of seed, choice, output position and token id.

Nothing carries state from one draw to the next, so batching, preemption and the device cannot change it.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_LOW_32 = 0xFFFFFFFF
# Both are below 2**31, so no product overflows a signed 64-bit integer.
MIX_MULTIPLIERS = (0x21F0AAAD, 0x735A2D97)
# Just under 2**-32, so that rounding the largest hash to float32 cannot give 1.
HASH_TO_UNIT = 2.0**-32 * (1 - 2.0**-23)


def draw_keys(seeds: NDArray[Any], choices: NDArray[Any], positions: NDArray[Any]) -> NDArray[np.int64]:
    """Two 32-bit keys per draw, `[draws, 2]`. Computed on the host."""
    state = np.zeros(len(seeds), np.uint64)
    for part in (seeds, choices, positions):
        state = _splitmix64(state ^ part.astype(np.int64).view(np.uint64))
    return np.stack([state >> np.uint64(32), state & np.uint64(_LOW_32)], axis=1).astype(np.int64)


def token_hashes(keys: Any, token_ids: Any) -> Any:
    """A 32-bit hash for each draw and token, in any framework's int64 arrays."""
    return _mix32((_mix32(token_ids ^ keys[:, :1]) + keys[:, 1:]) & _LOW_32)


def _splitmix64(state: NDArray[np.uint64]) -> NDArray[np.uint64]:
    state = state + np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


def _mix32(value: Any) -> Any:
    value = ((value ^ (value >> 16)) * MIX_MULTIPLIERS[0]) & _LOW_32
    value = ((value ^ (value >> 15)) * MIX_MULTIPLIERS[1]) & _LOW_32
    return value ^ (value >> 15)
