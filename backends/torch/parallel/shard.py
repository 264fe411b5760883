"""One rank's part of the decoder: the shared one, narrowed, with collectives attached from outside."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ...checkpoint import Weights
from ...model import Decoder, Function, Ops
from ...model.architecture import Architecture
from ...model.decoder import Layer
from ..ops import TorchEmbedding, TorchOps
from ..step import TorchStep
from .collectives import Collectives
from .experts import with_held_experts
from .layout import Layout
from .slices import SlicedWeights


class Shard(Decoder):
    """The stages form a ring, and the first holds both ends of the model.

    So tied embeddings are stored once, and the logits arise on the rank that samples.
    """

    ops: TorchOps

    def __init__(self, model: Architecture, weights: Weights, ops: Ops, length: int, layout: Layout) -> None:
        """`model` and `weights` are whole. Loading needs no other rank."""
        assert isinstance(ops, TorchOps)
        self.layout, self.collectives = layout, Collectives(layout)
        layer_ops = with_held_experts(ops, layout) if layout.whole_experts else ops

        def build(_: int, make: Callable[[Ops], Layer]) -> Layer:
            layer = make(layer_ops)
            # Before the norms that some families put here, since a norm of a partial sum means nothing.
            layer.after_attention = self._after_summing(layer.after_attention)
            layer.after_mlp = self._after_summing(layer.after_mlp)
            return layer

        sliced = SlicedWeights(weights, model, layout)
        super().__init__(layout.narrowed(model), sliced, ops, length, build, layout.layers(model))

    def forward(self, step: TorchStep) -> Tensor:
        """The result is the model's only on the first stage."""
        first = self.layout.stage == 0
        hidden = self._embed(step) if first else self._receive(step)
        for layer in self.layers:
            hidden = layer(hidden, step)
        if self.layout.stages == 1:
            return hidden
        self.collectives.pass_on(hidden)
        return self._receive(step) if first else hidden

    def logits(self, hidden: Tensor) -> Tensor:
        vocab_size = self.architecture.vocab_size
        if self.layout.stage:  # it has no head, and is asked only by the steps that measure memory
            return hidden.new_zeros(len(hidden), vocab_size)
        return self.collectives.side_by_side(super().logits(hidden))[:, :vocab_size].contiguous()

    def _embed(self, step: TorchStep) -> Tensor:
        embedding, held = self.embedding, self.layout.vocabulary(self.architecture)
        assert isinstance(embedding, TorchEmbedding)
        wanted = step.tokens - held.start
        nearest = wanted.clamp(0, len(held) - 1)
        rows = functional.embedding(nearest, embedding.table).masked_fill((wanted != nearest)[:, None], 0)
        return self.collectives.summed(rows) * embedding.scale

    def _receive(self, step: TorchStep) -> Tensor:
        shape = (len(step.batch.tokens), self.architecture.hidden_size)
        return self.collectives.receive(torch.empty(shape, dtype=self.ops.dtype, device=self.ops.device))

    def _after_summing(self, function: Function) -> Function:
        summed = self.collectives.summed
        return lambda tensor: function(summed(tensor))
