"""Tensor parallelism: a loader that reads only this rank's part of each tensor, and adds the collectives."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from ...checkpoint import Matrix, Weight, Weights
from ...checkpoint.quantized import join
from ...model import Attention, AttentionShape, Axis, Embedding, Function, Loader, Site, Window
from ..attention import sink_logits_of
from ..ops import TorchEmbedding, TorchOps
from ..step import TorchStep
from .collectives import Collectives
from .context import ContextParallelAttention


class ShardLoader(Loader):
    """Loading needs no other rank."""

    ops: TorchOps

    def __init__(
        self, weights: Weights, ops: TorchOps, length: int, windows: Sequence[Window], collectives: Collectives
    ) -> None:
        ops.share_context(collectives.layout.context_share)
        super().__init__(weights, ops, length, windows)
        self.collectives = collectives
        self.all_reduce = collectives.all_reduce
        self._layout = collectives.layout

    def held(self, axis: Axis) -> range:
        return self._layout.held(axis, self._layout.tp_rank)

    def bias(self, prefix: str, site: Site, expert: int = 0) -> Weight:
        bias = super().bias(prefix, site, expert)
        is_summed = self._layout.splits(site.inputs)
        return np.zeros_like(bias) if is_summed and self._layout.tp_rank else bias  # it must enter the sum once

    def attention(self, shape: AttentionShape) -> Attention:
        if self._layout.dcp_size == 1:
            return super().attention(shape)
        partial = self.ops.partial_attention(replace(shape, heads=shape.heads * self._layout.dcp_size, sink_logits=()))
        attention = ContextParallelAttention(partial, self.collectives, sink_logits_of(shape, self.ops.device))
        self.attentions.append((shape, attention))
        return attention

    def rms_norm(self, name: str, axis: Axis, eps: float, offset: float) -> Function:
        """A norm over features that are split gathers them all, and keeps this rank's part of the result.

        Ranks that share a KV head bring it twice. They do so for every head alike, which leaves the mean as it is.
        """
        layout = self._layout
        if layout.tp_size == 1 or not layout.splits(axis):
            return super().rms_norm(name, axis, eps, offset)
        units = self.read(f"{name}.weight", Axis(axis.features)).reshape(axis.count, axis.size)
        gathered = [unit for rank in range(layout.tp_size) for unit in layout.held(axis, rank)]
        weight = units[gathered][:, axis.order or slice(None)].ravel().astype(np.float32)
        norm, all_gather = self.ops.norm(weight + np.float32(offset), eps), self.collectives.all_gather
        return lambda tensor: norm(all_gather(tensor)).chunk(layout.tp_size, dim=1)[layout.tp_rank]

    def embedding(self, name: str, vocab_size: int, hidden_size: int, scale: float = 1.0) -> Embedding:
        own = super().embedding(name, vocab_size, hidden_size, scale)
        assert isinstance(own, TorchEmbedding)
        return _VocabParallelEmbedding(own, vocab_size, self.collectives)

    def output_head(self, name: str, vocab_size: int, hidden_size: int) -> Function:
        own = super().output_head(name, vocab_size, hidden_size)
        return _gathering_logits(own, vocab_size, self.collectives)

    def vocabulary(self, name: str, vocab_size: int, hidden_size: int) -> Matrix:
        """This rank's rows of a vocabulary's matrix, with zeros for any past its end."""
        held = self._layout.vocabulary(vocab_size)
        self.declare(f"{name}.weight")
        part = (slice(held.start, min(held.stop, vocab_size)),)
        rows = self.weights.matrix(f"{name}.weight", vocab_size, hidden_size, part=part)
        missing = len(held) - rows.shape[0]
        dtype = rows.dtype if isinstance(rows, np.ndarray) else np.float32
        return join([rows, np.zeros((missing, hidden_size), dtype)]) if missing else rows


@dataclass(frozen=True)
class _VocabParallelEmbedding:
    own: TorchEmbedding
    vocab_size: int
    collectives: Collectives

    def __call__(self, step: TorchStep) -> Tensor:
        """Each rank looks up the tokens that it holds, and gives zeros for the rest."""
        held = self.collectives.layout.vocabulary(self.vocab_size)
        wanted = step.tokens - held.start
        nearest = wanted.clamp(0, len(held) - 1)
        rows = self.own.rows(nearest).masked_fill((wanted != nearest)[:, None], 0)
        return self.collectives.all_reduce(rows) * self.own.scale

    def as_head(self) -> Function:
        return _gathering_logits(self.own.as_head(), self.vocab_size, self.collectives)


def _gathering_logits(own: Function, vocab_size: int, collectives: Collectives) -> Function:
    return lambda hidden: collectives.all_gather(own(hidden))[:, :vocab_size].contiguous()
