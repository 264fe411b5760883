"""Products with matrices that stay packed on the device, and are widened a piece at a time by stock operators."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from ..checkpoint.quantized import Quantized

_WIDENED_AT_ONCE = 2**24  # weights, which bounds the memory that a product borrows


class PackedProduct:
    """Takes the steps of `Quantized.dense`, so its weights are those that widening at load would give."""

    def __init__(self, matrix: Quantized, device: torch.device) -> None:
        def upload(array: NDArray[Any]) -> Tensor:
            return torch.from_numpy(np.array(array, order="C")).to(device)

        self._inputs = matrix.inputs
        self._group_size = min(matrix.group_size, matrix.inputs)
        self._bits = matrix.bits
        self._table = upload(matrix.table)
        self._codes = upload(matrix.codes)
        self._high_bits = None if matrix.high_bits is None else upload(matrix.high_bits)
        self._scales = upload(matrix.scales.values(matrix.inputs))
        self._zeros = None if matrix.zeros is None else upload(matrix.zeros.values.astype(np.float16))
        self._offsets = None if matrix.offsets is None else upload(matrix.offsets.values(matrix.inputs))
        self._order = None if matrix.input_order is None else upload(matrix.input_order)

    def __call__(self, tensor: Tensor) -> Tensor:
        if self._order is not None:
            tensor = tensor.index_select(1, self._order)
        step = max(1, _WIDENED_AT_ONCE // self._inputs)
        pieces = (slice(first, first + step) for first in range(0, len(self._codes), step))
        return side_by_side([functional.linear(tensor, self._widen(rows).to(tensor.dtype)) for rows in pieces])

    def _widen(self, rows: slice) -> Tensor:
        inputs = self._inputs
        codes = _unpack(self._codes[rows], 8 if self._bits == 8 else 4)[:, :inputs]
        if self._high_bits is not None:
            codes = codes | (_unpack(self._high_bits[rows], self._bits - 4)[:, :inputs] << 4)
        codes = functional.pad(codes, (0, -inputs % self._group_size))
        groups = self._table.index_select(0, codes.flatten().int()).view(len(codes), -1, self._group_size)
        if self._zeros is not None:
            groups -= self._zeros[rows, :, None]
        groups *= self._scales[rows, :, None]
        if self._offsets is not None:
            groups += self._offsets[rows, :, None]
        return groups.flatten(1)[:, :inputs]


def side_by_side(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim=1)


def _unpack(packed: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return packed
    return torch.stack([(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], dim=2).flatten(1)
