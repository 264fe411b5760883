"""The sampler's arrays, with its three costly primitives in C."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...sampling import Arrays, NumpyArrays
from ...sampling.arrays import Array
from .library import Library
from .program import Matrix

_INSERTION_LIMIT = 128  # the C kernel keeps its best values in order, which suits only a few


class KernelArrays(NumpyArrays):
    def __init__(self, library: Library) -> None:
        self._library = library
        self._scratch = np.empty((0, 0), np.float32)

    def draw(self, logits: Array, floor: Array, keys: Array, noisy: Array) -> Array:
        tokens = np.empty((len(logits), 1), np.int64)
        keys, noisy = np.ascontiguousarray(keys, np.int64), np.ascontiguousarray(noisy, bool)
        self._library.call("draw", _matrix(logits), _floats(floor), keys, noisy, tokens)
        return tokens

    def nucleus_floor(self, logits: Array, top_p: Array, floor: Array) -> Array:
        if self._scratch.shape[0] < len(logits) or self._scratch.shape[1] <= logits.shape[1]:
            self._scratch = np.empty((len(logits), logits.shape[1] + 1), np.float32)
        cuts = np.empty((len(logits), 1), np.float32)
        self._library.call("nucleus", _matrix(logits), _floats(top_p), _floats(floor), _matrix(self._scratch), cuts)
        return cuts

    def top(self, array: Array, count: int) -> tuple[Array, Array]:
        if count > _INSERTION_LIMIT:
            return super().top(array, count)
        best, places = np.full((len(array), count), -np.inf, np.float32), np.zeros((len(array), count), np.int64)
        self._library.call("top", _matrix(array), count, best, places)
        return best, places

    def kth_largest(self, array: Array, counts: NDArray[np.int64]) -> Array:
        if counts.max() > _INSERTION_LIMIT:
            return super().kth_largest(array, counts)
        return Arrays.kth_largest(self, array, counts)  # by way of `top`


def _floats(array: NDArray[Any]) -> NDArray[np.float32]:
    return np.ascontiguousarray(array, np.float32)


def _matrix(array: NDArray[Any]) -> Matrix:
    array = array if array.dtype == np.float32 and array.strides[1] == 4 else _floats(array)
    return Matrix(array, array.strides[0] // 4, array.shape[1], np.array([len(array)], np.int64))
