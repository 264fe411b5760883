"""A loaded matrix, and the context through which a pass can add to its product."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .operands import Function, Tensor
from .ops import Step

Update = Callable[[Tensor, Tensor, Step], Tensor]  # takes a linear's inputs and outputs, and gives new outputs
Updates = Mapping["Linear", Update]


class ImageRows(NamedTuple):
    """What images change about the tokens of a step. Each tensor has a row for every token."""

    angles: Tensor | None = None  # for `Ops.turn`, beside each layer's rope
    is_text: Tensor | None = None  # a column of 1s, with 0s for the tokens that `embeddings` replace
    embeddings: tuple[Tensor, ...] = ()  # zeros for text. Any after the first are added after the first layers

    def map(self, change: Function) -> "ImageRows":
        angles, is_text = (None if each is None else change(each) for each in (self.angles, self.is_text))
        return ImageRows(angles, is_text, tuple(map(change, self.embeddings)))

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in (self.angles, self.is_text, *self.embeddings) if each is not None]


class ForwardContext(NamedTuple):
    """What one pass of the model carries from layer to layer, beside the hidden states."""

    step: Step
    updates: Updates  # LoRA's, if this pass uses any adapter
    layer_inputs: Sequence[Tensor] = ()  # one for each layer, in a model that has `LayerInputs`
    images: ImageRows = ImageRows()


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
