"""Gives packed matrices their Triton kernels, once those have matched the portable product.

A check runs on the whole of the first matrix of each layout and shape, since those decide what is compiled.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np
from torch import Tensor

from ...checkpoint.quantized import Quantized
from ...model import Experts, Gating, QuantizedExperts, Weight
from ..ops import TorchOps
from ..packed import PackedProduct
from . import experts
from .packed import Coding, TritonProduct, suits_fp8_products, tilings, trial_tokens
from .packed_experts import PackedExperts, Stack, alike, group, stacked

Trial = Callable[[PackedProduct, Any], Sequence[Tensor]]  # of the second, which is the first or its `TritonProduct`


@dataclass
class Packing:
    processors: int
    fp8_products: bool = False  # whether FP8 weights may be multiplied with activations that are rounded to FP8
    rounds_to_fp8: bool = False  # whether any are

    def linear(self, ops: TorchOps, matrix: Quantized, bias: Weight | None) -> TritonProduct | None:
        return self._checked(ops, "product", matrix, bias, partial(_try_linear, ops), matrix.input_order is None)

    def experts(self, ops: TorchOps, weights: QuantizedExperts, activation: Gating) -> Experts | None:
        """None unless the experts have one format, and all passes its check."""
        first, second = alike(weights.gate_up), alike(weights.down)
        if not (first and second and _combine_agrees(ops, weights.down[0].shape[0])):
            return None
        first_bias, second_bias = weights.biases or (None, None)
        gate_up = self._stacks(ops, first, first_bias)
        down = gate_up and self._stacks(ops, second, second_bias)
        gate = ops.gate(activation, weights.down[0].shape[1])
        return cast(Experts, PackedExperts(gate_up, gate, down, weights.held)) if down else None

    def _stacks(self, ops: TorchOps, parts: list[list[Quantized]], biases: Weight | None) -> list[Stack]:
        """One for each part, or none at all."""
        stacks, first = [], 0
        for matrices in parts:
            width = matrices[0].shape[0]
            bias = None if biases is None else biases[:, first : first + width].ravel()
            first += width
            rows, input_orders = stacked(matrices)
            orders = None if input_orders is None else ops.constant(input_orders)
            trial = partial(_try_stack, ops, len(matrices), orders)
            if (product := self._checked(ops, "experts", rows, bias, trial, orders is None)) is None:
                return []
            stacks.append(Stack(product, orders))
        return stacks

    def _checked(
        self, ops: TorchOps, kind: str, matrix: Quantized, bias: Weight | None, trial: Trial, in_order: bool
    ) -> TritonProduct | None:
        """In FP8 if it can be, and else with the weights decoded."""

        uploaded = ops.packed_product(matrix, bias)
        case = (replace(matrix, input_order=None).layout, matrix.shape, bias is None, in_order)

        def checked(name: str, portable: PackedProduct) -> TritonProduct | None:
            def fused() -> Any:
                return TritonProduct(*portable, Coding.of(matrix.table), self.processors)

            return fused() if ops.check.agree(name, case, fused, lambda: portable, partial(trial, portable)) else None

        may_round = self.fp8_products and suits_fp8_products(matrix)
        if may_round and (product := checked(f"Triton FP8 {kind}", uploaded._replace(fp8=True))):
            self.rounds_to_fp8 = True
            return product
        return checked(f"Triton {matrix.bits}-bit {kind}", uploaded)


def _try_linear(ops: TorchOps, portable: PackedProduct, product: Any) -> list[Tensor]:
    chosen = ops.constant(np.array([portable.matrix.outputs - 1, 0]))
    inputs = (ops.check.random(tokens, portable.matrix.inputs) for tokens in trial_tokens(portable))
    return [*map(product, inputs), product.rows(chosen)]


def _try_stack(ops: TorchOps, count: int, orders: Tensor | None, portable: PackedProduct, product: Any) -> list[Tensor]:
    """Each token chooses the last expert, one that is not held, and the first, and so fills more than one tile."""
    width, held, results = portable.matrix.outputs // count, range(1, count + 1), []
    for tiling in tilings(portable):
        inputs = ops.check.random(tiling.rows + 1, portable.matrix.inputs)
        if isinstance(product, TritonProduct):
            chosen = ops.constant(np.array([[count, 0, 1]] * len(inputs)))
            terms = Stack(product, orders)(inputs, chosen, held, group(chosen, held, tiling.rows))
            results += [terms[::3], terms[2::3]]
            continue
        for expert in (count - 1, 0):
            ordered = inputs if orders is None else inputs.index_select(1, orders[expert])
            results.append(portable.multiply(ordered, slice(expert * width, (expert + 1) * width)))
    return results


def _combine_agrees(ops: TorchOps, width: int) -> bool:
    held = range(1, 3)

    def portable(terms: Tensor, chosen: Tensor, shares: Tensor, held: range) -> Tensor:
        shares = shares * ((chosen >= held.start) & (chosen < held.stop))
        return (terms.view(*chosen.shape, width) * shares[..., None]).sum(1)

    def trial(combine: Callable[[Tensor, Tensor, Tensor, range], Tensor]) -> list[Tensor]:
        chosen, shares = (
            ops.constant(np.array([[2, 0, 1], [3, 1, 0]])),
            ops.check.random(2, 3, seed=1).float(),
        )
        return [combine(ops.check.random(6, width), chosen, shares, held)]

    return ops.check.agree("Triton sum of the experts", width, lambda: experts.combine, lambda: portable, trial)
