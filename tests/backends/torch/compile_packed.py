"""As `compile_kernels`, for packed weights: `python -m tests.backends.torch.compile_packed 90 [LAYOUT...]`."""

import json
import sys

import torch

from slotserve.backends.torch.cuda.packed import Coding, TritonProduct, suits_fp8_products, tilings, trial_tokens
from slotserve.backends.torch.cuda.packed_experts import Stack, group
from slotserve.backends.torch.packed import PackedMatrix

from .compile_kernels import CPU, compile_only
from .packed_cases import LAYOUTS, random_matrix

INPUTS = 2048


def launch(product, orders, tokens):
    for count in tokens:
        inputs, chosen = torch.empty(count, INPUTS, dtype=product.dtype), torch.empty(count, 2, dtype=torch.int64)
        product(inputs)
        product.rows(chosen[:, 0])
        Stack(product, orders)(inputs, chosen, range(4), group(chosen, range(4), product.tiling(count).rows))


def main(capability, layouts):
    built, recompiled = compile_only(capability), 0
    for layout in layouts:
        matrix = random_matrix(layout, 256, INPUTS)
        packed, fp8 = PackedMatrix.upload(matrix, CPU), capability >= 89 and suits_fp8_products(matrix)
        bias = torch.empty(256, dtype=torch.bfloat16)
        product = TritonProduct(packed, bias, bias.dtype, fp8, Coding.of(matrix.table), processors=132)
        orders = None if packed.input_order is None else packed.input_order.repeat(4, 1)
        launch(product, orders, trial_tokens(product))
        first = len(built)
        launch(product, orders, [2, *(tiling.rows for tiling in tilings(product)), 2048])
        recompiled += len(built) - first
    json.dump({"kernels": list(built.values()), "recompiled": recompiled}, sys.stdout)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:] or LAYOUTS)
