"""Chooses the operator for each quantized matrix, and checks it at load."""

from collections.abc import Sequence
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from ..checkpoint.quantized import Matrix, Quantized, Weight
from ..model import Function
from ..torch.ops import TorchOps
from ..torch.packed import side_by_side
from . import packed
from .chips import Chip
from .experts import GroupedProduct
from .vendor import Npu

_OPERATORS: dict[packed.Method, str] = {
    "static": "npu_quantize and npu_quant_matmul",
    "dynamic": "npu_dynamic_quant and npu_quant_matmul",
    "weight-only": "npu_weight_quant_batchmatmul",
}
_TRIAL_ROWS = (2, 0, 17)  # of each expert


class Packer:
    """Its methods give None for weights that no operator takes, and, with a warning, where one fails its check."""

    def __init__(self, npu: Npu) -> None:
        self._npu = npu
        self.rounds_activations = False

    def linear(self, ops: TorchOps, matrix: Weight | Quantized, bias: Weight | None) -> Function | None:
        if not isinstance(matrix, Quantized) or not (method := packed.linear_method(matrix, self._npu.chip)):
            return None

        def product(matrix: Quantized, bias: Weight | None) -> Function:
            step = packed.LONGEST_AXIS
            pieces = [matrix.rows(slice(first, first + step)) for first in range(0, matrix.shape[0], step)]
            products = [packed.linear_product(self._npu, piece, method, ops.dtype) for piece in pieces]
            offset = None if bias is None else ops.weight(bias)

            def multiply(tensor: Tensor) -> Tensor:
                result = side_by_side([each(tensor) for each in products])
                return result if offset is None else result + offset

            return multiply

        name = f"{_OPERATORS[method]}, with {matrix.bits}-bit weights,"
        if not ops.check.packed(name, product, matrix, bias, partial(packed.trial_inputs, matrix, method)):
            return None
        self.rounds_activations |= method != "weight-only"
        return product(matrix, bias)

    def grouped(self, ops: TorchOps, *stacks: Sequence[Matrix]) -> list[GroupedProduct] | None:
        """A product for each stack of experts' matrices, if all can have one."""
        chosen = []
        for stack in stacks:
            method, matrices = packed.grouped_method(stack, self._npu.chip), cast(Sequence[Quantized], stack)
            if not (method and self._grouped_agrees(ops, matrices[: len(_TRIAL_ROWS)], method)):
                return None
            chosen.append((matrices, method))
        self.rounds_activations |= any(method != "weight-only" for _, method in chosen)
        return [packed.grouped_product(self._npu, matrices, method, ops.dtype) for matrices, method in chosen]

    def _grouped_agrees(self, ops: TorchOps, few: Sequence[Quantized], method: packed.Method) -> bool:
        counts, is_310p = _TRIAL_ROWS[-len(few) :], self._npu.chip is Chip.P310

        def widened(rows: Tensor, _: Tensor) -> Tensor:
            shares = zip(few, rows.split(counts), strict=True)
            return torch.cat([ops.product(ops.weight(matrix.dense()))(own) for matrix, own in shares if len(own)])

        def trial(product: GroupedProduct) -> list[Tensor]:
            sizes = torch.tensor(np.cumsum(counts) if is_310p else counts).to(ops.device)
            return [product(ops.weight(packed.trial_inputs(few[0], method, sum(counts))), sizes)]

        name = "npu_quant_grouped_matmul_dequant" if is_310p else f"npu_grouped_matmul, with {method} quantization,"
        fused = partial(packed.grouped_product, self._npu, few, method, ops.dtype)
        return ops.check.agree(name, (few[0].layout, few[0].shape), fused, lambda: widened, trial)
