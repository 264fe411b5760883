"""Products with integer weights that stay packed, by `weight_only_linear`."""

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor
from paddle.nn import quant

from ...checkpoint.quantized import Quantized, pack_bits
from ...checkpoint.quantized.signed import as_signed, signed_bits
from ...model import Function, Weight
from ..arrays import upload
from ..ops import PaddleOps

GROUP_SIZES = (64, 128)
_ARCHITECTURES = (75, 80, 86, 89, 90)  # those that share the layout of `interleave`
_TILE = 64


def takes(matrix: Quantized, architecture: int, precision: str) -> bool:
    outputs, inputs = matrix.shape
    size = matrix.group_size
    has_groups = size >= inputs or (size in GROUP_SIZES and inputs % size == 0)
    fits = signed_bits(matrix) is not None and has_groups and inputs % _TILE == 0 and outputs % _TILE == 0
    return fits and architecture in _ARCHITECTURES and precision != "float32"


def product(ops: PaddleOps, architecture: int, matrix: Quantized, bias: Weight | None) -> Function:
    """The operator takes no zeros. Their term is a small product of its own, with the mean of each group's inputs."""
    signed, bits, size = as_signed(matrix), signed_bits(matrix), min(matrix.group_size, matrix.inputs)
    assert bits is not None
    groups = signed.scales.shape[1]
    weights = upload(interleave(signed.levels, bits))
    scales = ops.weight(signed.scales[:, 0] if groups == 1 else signed.scales.T)
    offset = None if bias is None else ops.weight(bias)
    order = None if matrix.input_order is None else upload(matrix.input_order)
    zeros_term = None if signed.zeros is None else ops.linear(-signed.zeros * signed.scales * size)

    def multiply(tensor: Tensor) -> Tensor:
        if order is not None:
            tensor = paddle.gather(tensor, order, axis=1)
        result = quant.weight_only_linear(
            tensor, weights, offset, scales, f"int{bits}", architecture, -1 if groups == 1 else size
        )
        if zeros_term is None:
            return result
        means = paddle.mean(tensor.astype("float32").reshape([-1, groups, size]), axis=2)
        return result + zeros_term(means.astype(ops.precision))

    return multiply


def interleave(levels: NDArray[np.int8], bits: int) -> NDArray[np.int8]:
    """CUTLASS's layout of `[outputs, inputs]`, as `weight_quantize` gives it. That operator would round them again.

    Levels become unsigned. Two rows, or four at 4 bits, take turns by tiles, each in the tensor cores' order.
    """
    per_word, rows = 32 // bits, 16 // bits
    by_threads = np.arange(_TILE).reshape(-1, per_word // 2, 4, 2).transpose(0, 2, 1, 3)
    evens_first = by_threads.swapaxes(2, 3).ravel()
    unsigned = levels.view(np.uint8) + np.uint8(2 ** (bits - 1))
    tiles = unsigned.reshape(len(levels) // rows, rows, -1, _TILE).swapaxes(1, 2).take(evens_first, axis=3)
    return pack_bits(tiles.ravel(), bits).view(np.int8).reshape(-1, levels.shape[1])
