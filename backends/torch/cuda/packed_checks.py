"""Checks at load of the packed kernels. They run on a whole matrix, since its shape decides what is compiled."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from ..ops import TorchOps
from ..packed import PackedProduct, Product
from .packed import TritonProduct, trial_tokens

Agrees = Callable[[TorchOps, str, Hashable, Callable[[], TritonProduct], PackedProduct], bool]


def product_agrees(
    ops: TorchOps, name: str, case: Hashable, fused: Callable[[], TritonProduct], portable: PackedProduct
) -> bool:
    def trial(product: Product) -> list[Tensor]:
        chosen = torch.tensor([portable.matrix.outputs - 1, 0], device=ops.device)
        inputs = (ops.check.random(tokens, portable.matrix.inputs) for tokens in trial_tokens(portable))
        return [*map(product, inputs), product.rows(chosen)]

    return ops.check.agree(name, case, fused, lambda: portable, trial)
