"""A loaded matrix, and the context through which a pass can add to its product."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .ops import Function, Step, Tensor

Update = Callable[[Tensor, Tensor, Step], Tensor]  # takes a linear's inputs and outputs, and gives new outputs
Updates = Mapping["Linear", Update]


class ForwardContext(NamedTuple):
    """What one pass of the model carries from layer to layer, beside the hidden states."""

    step: Step
    updates: Updates  # LoRA's, if this pass uses any adapter
    layer_inputs: Sequence[Tensor] = ()  # one for each layer, in a model that has `LayerInputs`


Block = Callable[[Tensor, ForwardContext], Tensor]
AnyLayer = Callable[[Any, ForwardContext], Any]  # takes and gives its model's own form of the hidden states


@dataclass(frozen=True, eq=False)
class Linear:
    product: Function
    all_reduce: Function  # sums the ranks' results, where each has only some of the inputs
    inputs: int
    outputs: int
    modules: Mapping[str, range]  # the checkpoint's names for it and for its parts, with the outputs of each
    order: Any  # an index that takes outputs from the checkpoint's order to the product's

    def __call__(self, tensor: Tensor, context: ForwardContext) -> Tensor:
        result = self.product(tensor)
        if update := context.updates.get(self):
            result = update(tensor, result, context.step)
        return self.all_reduce(result)


def unchanged(tensor: Tensor) -> Tensor:
    return tensor
