"""Gemma 4's layer, and the input that each one may get from the tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..linear import Block, ForwardContext
from ..loader import Loader
from ..operands import Activation, Tensor
from ..site import Axis, Site
from .layer import Layer, LayerSpec, Residual
from .norm import RmsNorm


@dataclass(frozen=True, kw_only=True)
class LayerInputs:
    """Each layer gets `size` features for each token: a row of a second embedding, plus a projection of the first."""

    hidden_size: int
    vocab_size: int
    layers: int
    size: int
    activation: Activation  # of the gate through which a layer lets them in

    @property
    def layer_sites(self) -> tuple[Site, Site]:
        hidden, inputs = Axis(self.hidden_size), Axis(self.size)
        return Site({"per_layer_input_gate": inputs}, hidden), Site({"per_layer_projection": hidden}, inputs)

    def build(self, loader: Loader, norm: RmsNorm) -> Callable[[Tensor, ForwardContext], Sequence[Tensor]]:
        """The result takes the embedded tokens."""
        ops, width, widths = loader.ops, self.layers * self.size, [self.size] * self.layers
        embed = loader.embedding("model.embed_tokens_per_layer", self.vocab_size, width, self.size**0.5)
        project = loader.linear("model", Site({"per_layer_model_projection": Axis(width)}, Axis(self.hidden_size)))
        normalise = norm.build(loader, "model.per_layer_projection_norm", Axis(self.size))
        scale = self.hidden_size**-0.5

        def forward(embedded: Tensor, context: ForwardContext) -> Sequence[Tensor]:
            projected = normalise(ops.scale(project(embedded, context), scale))
            return ops.split(ops.scale(ops.add(projected, embed(context.step)), 0.5**0.5), widths)

        return forward


@dataclass(frozen=True, kw_only=True)
class Gemma4Layer(LayerSpec):
    """After its MLP it adds its own input, if the model has those, and then scales the hidden states."""

    index: int
    inputs: LayerInputs | None

    @property
    def sites(self) -> tuple[Site, ...]:
        return (*super().sites, *(self.inputs.layer_sites if self.inputs else ()))

    def build(self, loader: Loader, prefix: str, norm: RmsNorm, *, is_first: bool) -> Layer:
        ops = loader.ops
        layer = super().build(loader, prefix, norm, is_first=True)  # the scaling leaves nothing pending
        own_input = self.inputs and self._gated_input(self.inputs, loader, prefix, norm)
        scale = float(loader.read(f"{prefix}.layer_scalar", Axis(1))[0])

        def forward(residual: Residual, context: ForwardContext) -> Residual:
            hidden = layer(residual, context).total(ops)
            if own_input:
                hidden = ops.add(hidden, own_input(hidden, context))
            return Residual(ops.scale(hidden, scale))

        return forward

    def _gated_input(self, inputs: LayerInputs, loader: Loader, prefix: str, norm: RmsNorm) -> Block:
        ops, index = loader.ops, self.index
        gate, project = (loader.linear(prefix, site) for site in inputs.layer_sites)
        normalise = norm.build(loader, f"{prefix}.post_per_layer_input_norm", Axis(inputs.hidden_size))

        def forward(hidden: Tensor, context: ForwardContext) -> Tensor:
            opening = ops.activate(gate(hidden, context), inputs.activation)
            return normalise(project(ops.multiply(opening, context.layer_inputs[index]), context))

        return forward
