"""A mixture of experts whose weights stay packed. As with `TritonExperts`, nothing waits for the GPU."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ...checkpoint.quantized import Matrix, Quantized, parts
from ...model import Choices, Function
from ..packed import side_by_side
from . import experts
from .kernels import packed
from .packed import Grouped, TritonProduct
from .rowwise import TILE_WIDTH


class Stack(NamedTuple):
    """One matrix of every held expert."""

    product: TritonProduct  # of their rows, one expert's after another's
    orders: Tensor | None  # [experts, inputs]: each one's `input_order`

    def __call__(self, inputs: Tensor, chosen: Tensor, held: range, grouped: Grouped) -> Tensor:
        if self.orders is not None:
            pairs, width = chosen.numel(), inputs.shape[1]
            ordered = inputs.new_empty(pairs, width)
            packed.reorder[pairs, math.ceil(width / TILE_WIDTH)](
                ordered, inputs, self.orders, chosen, pairs // len(inputs), held.start, held.stop, width, TILE_WIDTH
            )
            inputs = ordered
        return self.product.multiply(inputs, grouped)


class PackedExperts(NamedTuple):
    gate_up: list[Stack]  # several if, say, the gate has another format than the up projection
    gate: Function
    down: list[Stack]
    held: range

    def __call__(self, hidden: Tensor, choices: Choices) -> Tensor:
        chosen, shares = (tensor.contiguous() for tensor in choices)
        held, hidden = self.held, hidden.contiguous()
        grouped = group(chosen, held, self.down[0].product.tiling(math.ceil(chosen.numel() / len(held))).rows)
        gated = self.gate(side_by_side([stack(hidden, chosen, held, grouped) for stack in self.gate_up])).contiguous()
        terms = side_by_side([stack(gated, chosen, held, grouped) for stack in self.down])
        return experts.combine(terms, chosen, shares, held)


def group(chosen: Tensor, held: range, tile_rows: int) -> Grouped:
    return Grouped(*experts.group_pairs(chosen, held, tile_rows), tile_rows, len(held))


def alike(matrices: Sequence[Matrix]) -> list[list[Quantized]] | None:
    """For each part of the experts' matrices, that part of them all. None if their formats differ, or any is plain."""
    split = [[part for part in parts(matrix) if isinstance(part, Quantized)] for matrix in matrices]
    layouts = {tuple((replace(part, input_order=None).layout, part.shape) for part in each) for each in split}
    if len(layouts) > 1 or sum(part.shape[0] for part in split[0]) < matrices[0].shape[0]:
        return None
    return [list(each) for each in zip(*split, strict=True)]


def stacked(matrices: Sequence[Quantized]) -> tuple[Quantized, NDArray[np.int32] | None]:
    """What a `Stack` holds."""
    rows = Quantized.concatenate([replace(matrix, input_order=None) for matrix in matrices])
    if all(matrix.input_order is None for matrix in matrices):
        return rows, None
    unchanged = np.arange(rows.inputs, dtype=np.int32)
    return rows, np.stack([unchanged if matrix.input_order is None else matrix.input_order for matrix in matrices])
