"""The sampler's primitives, on Paddle's current device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from ...sampling import Arrays, NumpyArrays
from ...sampling.noise import token_hashes
from ..runtime.sampler_check import passes_check


def checked_arrays(vocab_size: int) -> Arrays:
    """Paddle's arrays if they sample as NumPy does. Otherwise NumPy's, with a warning."""
    arrays = PaddleArrays()
    return arrays if passes_check(arrays, vocab_size, "sampling on Paddle", "NumPy samples") else NumpyArrays()


def upload(array: NDArray[Any]) -> Tensor:
    """Always a copy."""
    return paddle.to_tensor(np.ascontiguousarray(array))


class PaddleArrays(Arrays):
    """`log_softmax` stays the shared one, because Paddle's own stops at -64 on the CPU."""

    def upload(self, array: NDArray[Any]) -> Tensor:
        return upload(array)

    def download(self, array: Tensor) -> NDArray[Any]:
        return np.asarray(array.numpy())

    def arange(self, count: int) -> Tensor:
        return paddle.arange(count, dtype="int64")

    def to_float(self, array: Tensor) -> Tensor:
        return array.astype("float32")

    def to_int32(self, array: Tensor) -> Tensor:
        return array.astype("int32")

    def to_int64(self, array: Tensor) -> Tensor:
        return array.astype("int64")

    def concat(self, arrays: Sequence[Tensor]) -> Tensor:
        return paddle.concat(list(arrays), axis=1)

    def where(self, condition: Tensor, chosen: Tensor, otherwise: Tensor | float) -> Tensor:
        if not isinstance(otherwise, Tensor):
            otherwise = paddle.full_like(chosen, otherwise)
        # Left to itself, Paddle broadcasts by adding zeros, and widens a plain number to float64.
        operands = (condition, chosen, otherwise)
        shape = list(np.broadcast_shapes(*(tuple(operand.shape) for operand in operands)))
        return paddle.where(*(each if list(each.shape) == shape else each.expand(shape) for each in operands))

    def exp(self, array: Tensor) -> Tensor:
        return paddle.exp(array)

    def log(self, array: Tensor) -> Tensor:
        return paddle.log(array)

    def log1p(self, array: Tensor) -> Tensor:
        return paddle.log1p(array)

    def row_max(self, array: Tensor) -> Tensor:
        return paddle.max(array, axis=1, keepdim=True)

    def row_sum(self, array: Tensor) -> Tensor:
        return paddle.sum(array, axis=1, keepdim=True)

    def argmax(self, array: Tensor) -> Tensor:
        # Paddle passes over NaN. It must win, as in NumPy, for the sampler to report the row as failed.
        return paddle.argmax(self.where(array == array, array, np.inf), axis=1, keepdim=True)

    def top(self, array: Tensor, count: int) -> tuple[Tensor, Tensor]:
        values, indices = paddle.topk(array, count, axis=1)
        return values, indices

    def take(self, array: Tensor, index: Tensor) -> Tensor:
        return paddle.take_along_axis(array, index, 1)

    def put(self, array: Tensor, index: Tensor, values: Tensor) -> None:
        array.put_along_axis_(index, values, 1)

    def add_at(self, array: Tensor, index: Tensor, values: Tensor) -> None:
        array.put_along_axis_(index, values, 1, reduce="add")

    def divide(self, array: Tensor, divisor: Tensor) -> None:
        array.divide_(divisor)  # `/=` would make a new tensor

    def hashes(self, keys: Tensor, tokens: Tensor) -> Tensor:
        return token_hashes(_Integers(keys), _Integers(tokens)).tensor


def _operator(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[["_Integers", "_Integers | int"], "_Integers"]:
    def apply(left: "_Integers", right: "_Integers | int") -> "_Integers":
        other = right.tensor if isinstance(right, _Integers) else paddle.full([1], right, "int64")
        return _Integers(function(left.tensor, other))

    return apply


@dataclass(frozen=True)
class _Integers:
    """An int64 tensor that the shared hash can work on. Paddle's `&` refuses a Python integer."""

    tensor: Tensor

    __add__ = _operator(paddle.add)
    __mul__ = _operator(paddle.multiply)
    __and__ = _operator(paddle.bitwise_and)
    __xor__ = _operator(paddle.bitwise_xor)
    __rshift__ = _operator(paddle.bitwise_right_shift)

    def __getitem__(self, index: Any) -> "_Integers":
        return _Integers(self.tensor[index])
