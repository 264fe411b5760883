"""The decoder that every generating family and every step backend runs."""

from dataclasses import dataclass
from functools import partial

from ..checkpoint.side_models import is_side_model
from .architecture import Architecture, Transformer
from .layers import LatentAttention, LayerSpec, RecurrentMixer, Residual, RmsNorm, SelfAttention
from .layers.gemma4 import LayerInputs
from .linear import ForwardContext, ImageRows, Updates, unchanged
from .loader import Loader
from .operands import Function, Tensor, Window
from .ops import Step
from .progress import with_progress
from .site import Axis


@dataclass(frozen=True, kw_only=True)
class DecoderSpec(Architecture):
    layers: tuple[LayerSpec, ...]
    norm: RmsNorm  # the kind of every norm in the model
    tied_embeddings: bool | None  # None where that depends on whether the checkpoint has a head
    embedding_name: str = "model.embed_tokens"
    norm_name: str = "model.norm"  # of the one after the last layer
    has_head: bool = True  # False where only hidden states are wanted
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_soft_cap: float | None = None
    layer_inputs: LayerInputs | None = None

    @property
    def attentions(self) -> list[SelfAttention | LatentAttention]:
        return [layer.attention for layer in self.layers if layer.attention]

    @property
    def is_recurrent(self) -> bool:
        return any(isinstance(layer.mixer, RecurrentMixer) for layer in self.layers)

    @property
    def is_causal(self) -> bool:
        return all(each.causal for each in self.attentions if isinstance(each, SelfAttention))

    @property
    def windows(self) -> tuple[Window, ...]:
        return tuple(dict.fromkeys(attention.window for attention in self.attentions))

    @property
    def gives_logits(self) -> bool:
        return self.has_head

    @property
    def weights_per_token(self) -> int:
        """The number of weights that a token is multiplied by, the head's included."""
        body = sum(site.weights_per_token for layer in self.layers for site in layer.sites)
        return body + self.vocab_size * self.hidden_size

    def build(self, loader: Loader) -> "Decoder":
        return Decoder(self, loader, range(len(self.layers)))


class Decoder(Transformer):
    architecture: DecoderSpec

    def __init__(self, spec: DecoderSpec, loader: Loader, layers: range) -> None:
        """Loads those `layers`. The embedding and the head come with layer 0."""
        super().__init__(spec, loader)
        if 0 in layers:
            self._load_ends(spec, loader)
        self.layers = []
        for index in with_progress(layers):
            prefix = f"model.layers.{index}"
            build = partial(spec.layers[index].build, loader, prefix, spec.norm, is_first=index == layers.start)
            self.layers.append(loader.layer(prefix, build))

    def forward(self, step: Step, updates: Updates) -> Tensor:
        return self.run_layers(self.embedding(step), ForwardContext(step, updates))

    def forward_with_images(self, step: Step, updates: Updates, images: ImageRows) -> Tensor:
        """Text is multiplied by 1, turned by no angle and has 0 added, so it comes out as from `forward`."""
        hidden = self.embedding(step)
        if images.embeddings:
            hidden = self.ops.add(self.ops.multiply(hidden, images.is_text), images.embeddings[0])
        return self.run_layers(hidden, ForwardContext(step, updates, images=images))

    def run_layers(self, hidden: Tensor, context: ForwardContext) -> Tensor:
        if self.architecture.layer_inputs:
            context = context._replace(layer_inputs=self._layer_inputs(hidden, context))
        residual = Residual(hidden)
        deepstack = context.images.embeddings[1:]
        for index, layer in enumerate(self.layers):
            residual = layer(residual, context)
            if index < len(deepstack):
                residual = residual._replace(pending=self.ops.add(residual.pending, deepstack[index]))
        return residual.total(self.ops)

    def head(self, hidden: Tensor) -> Tensor:
        result = self._project(self.norm(hidden))
        ops, spec = self.ops, self.architecture
        if spec.has_head and spec.logit_scale != 1:
            result = ops.scale(result, spec.logit_scale)
        if spec.has_head and (cap := spec.logit_soft_cap):
            result = ops.scale(ops.activate(ops.scale(result, 1 / cap), "tanh"), cap)
        return result

    def _load_ends(self, spec: DecoderSpec, loader: Loader) -> None:
        self.embedding = loader.embedding(spec.embedding_name, spec.vocab_size, spec.hidden_size, spec.embedding_scale)
        self.norm = spec.norm.build(loader, spec.norm_name, Axis(spec.hidden_size))
        if spec.layer_inputs:
            self._layer_inputs = spec.layer_inputs.build(loader, spec.norm)
        self._project: Function = unchanged
        if spec.has_head:
            if spec.tied_embeddings or (spec.tied_embeddings is None and "lm_head.weight" not in loader.weights):
                loader.skip_tied_copy("lm_head.weight", f"{spec.embedding_name}.weight")
                self._project = self.embedding.as_head()
            else:
                self._project = loader.output_head("lm_head", spec.vocab_size, spec.hidden_size)
            loader.refuse_undeclared("lm_head.")
        # Each layer checks its own tensors. Any numbered past the last predict further tokens, and are not run.
        outside = (name for name in loader.weights.names if not name.startswith("model.layers."))
        loader.refuse_undeclared("model.", skipping=("model.layers.", *filter(is_side_model, outside)))
