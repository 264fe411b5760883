"""Matrices that stay packed on the device, and their products by stock operators, which widen a piece at a time."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from ..checkpoint.quantized import Quantized, Runs, Scales
from ..model import Function

Rows = slice | Tensor

_WIDENED_AT_ONCE = 2**24  # weights, which bounds the memory that a product borrows


class PackedRuns(NamedTuple):
    """`Runs` on the device. Not every device has the 8-bit floats, so those stay bytes."""

    values: Tensor  # [runs, outputs], so that a tile's outputs lie together
    length: int
    dtype: str
    table: Tensor | None  # what each byte of an 8-bit float stands for

    def floats(self, rows: Rows) -> Tensor:
        """`[rows, runs]`."""
        values = self.values[:, rows].T
        return values.float() if self.table is None else _look_up(self.table, values)


class PackedScales(NamedTuple):
    fine: PackedRuns
    coarse: PackedRuns | None
    divide: bool

    def floats(self, rows: Rows) -> Tensor:
        fine = self.fine.floats(rows)
        if self.coarse is None:
            return fine
        coarse = self.coarse.floats(rows)
        if coarse.shape[1] > 1:
            coarse = coarse[..., None].expand(-1, -1, self.coarse.length // self.fine.length).flatten(1)
        return fine / coarse[:, : fine.shape[1]] if self.divide else fine * coarse[:, : fine.shape[1]]


class PackedMatrix(NamedTuple):
    """A `Quantized` on the device, at the same size. The Triton kernels read these very tensors."""

    inputs: int
    bits: int
    table: Tensor
    codes: Tensor
    high_bits: Tensor | None
    scales: PackedScales
    zeros: PackedRuns | None
    offsets: PackedScales | None
    input_order: Tensor | None

    @classmethod
    def upload(cls, matrix: Quantized, device: torch.device) -> "PackedMatrix":
        def array(values: NDArray[Any]) -> Tensor:
            values = np.require(values, requirements=["C", "W"])
            if values.dtype.name == "bfloat16":  # torch cannot read NumPy's
                return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16).to(device)
            return torch.from_numpy(values).to(device)

        def runs(runs: Runs) -> PackedRuns:
            values, dtype, table = runs.values, runs.values.dtype, None
            if dtype.name.startswith("float8"):
                values = values.view(np.uint8)
                table = array(np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32))
            return PackedRuns(array(values).T.contiguous(), runs.length, dtype.name, table)

        def scales(scales: Scales) -> PackedScales:
            return PackedScales(runs(scales.fine), runs(scales.coarse) if scales.coarse else None, scales.divide)

        return cls(
            inputs=matrix.inputs,
            bits=matrix.bits,
            table=array(matrix.table),
            codes=array(matrix.codes),
            high_bits=None if matrix.high_bits is None else array(matrix.high_bits),
            scales=scales(matrix.scales),
            zeros=runs(matrix.zeros) if matrix.zeros else None,
            offsets=scales(matrix.offsets) if matrix.offsets else None,
            input_order=None if matrix.input_order is None else array(matrix.input_order),
        )

    @property
    def outputs(self) -> int:
        return len(self.codes)

    def in_order(self, tensor: Tensor) -> Tensor:
        """Its features in the order of the columns."""
        return tensor if self.input_order is None else tensor.index_select(1, self.input_order)

    def pieces(self, weights: int) -> Iterator[slice]:
        """Consecutive rows, with about so many weights."""
        step = max(1, weights // self.inputs)
        return (slice(first, min(first + step, self.outputs)) for first in range(0, self.outputs, step))

    def widen(self, rows: Rows) -> Tensor:
        """In float32, by the steps of `Quantized.dense`, and so with the weights that widening at load would give."""
        inputs, size = self.inputs, min(self.scales.fine.length, self.inputs)
        codes = _unpack(self.codes[rows], 8 if self.bits == 8 else 4)[:, :inputs]
        if self.high_bits is not None:
            codes = codes | (_unpack(self.high_bits[rows], self.bits - 4)[:, :inputs] << 4)
        padded = functional.pad(codes, (0, -inputs % size))
        groups: Tensor = _look_up(self.table, padded).unflatten(1, (-1, size))
        if self.zeros is not None:
            groups -= self.zeros.floats(rows)[..., None]
        groups *= self.scales.floats(rows)[..., None]
        if self.offsets is not None:
            groups += self.offsets.floats(rows)[..., None]
        return groups.flatten(1)[:, :inputs]


class Product(Protocol):
    def __call__(self, tensor: Tensor) -> Tensor: ...

    def rows(self, chosen: Tensor) -> Tensor:
        """Of the weights, in the model's dtype."""


class PackedProduct(NamedTuple):
    matrix: PackedMatrix
    bias: Tensor | None
    dtype: torch.dtype
    fp8: bool = False  # rounds the activations as an FP8 product does, of which this is then the reference

    def __call__(self, tensor: Tensor) -> Tensor:
        tensor = self.matrix.in_order(tensor)
        return side_by_side([self.multiply(tensor, rows) for rows in self.matrix.pieces(_WIDENED_AT_ONCE)])

    def multiply(self, tensor: Tensor, rows: slice) -> Tensor:
        """Some of the outputs, of inputs that are in the columns' order."""
        bias = None if self.bias is None else self.bias[rows]
        return functional.linear(_round_to_fp8(tensor) if self.fp8 else tensor, self.rows(rows), bias)

    def rows(self, chosen: Rows) -> Tensor:
        return self.matrix.widen(chosen).to(self.dtype)


class SideBySide(NamedTuple):
    """The product of a matrix whose parts have different formats."""

    products: list[Function]

    def __call__(self, tensor: Tensor) -> Tensor:
        return side_by_side([product(tensor) for product in self.products])


def side_by_side(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim=1)


def _round_to_fp8(tensor: Tensor) -> Tensor:
    """Each token's scale is a power of two, which costs a floating format nothing, and is exact to divide by."""
    exponents = tensor.float().abs().amax(1, keepdim=True).view(torch.int32) & 0x7F800000
    scales = exponents.view(torch.float32).clamp(min=2.0**-101) / 128
    return ((tensor / scales).to(torch.float8_e4m3fn).float() * scales).to(tensor.dtype)


def _look_up(table: Tensor, codes: Tensor) -> Tensor:
    return table.index_select(0, codes.flatten().int()).view(codes.shape)


def _unpack(packed: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return packed
    return torch.stack([(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], dim=2).flatten(1)
