"""A decoder's layer: a mixer and then an MLP, each added to the hidden states."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ..linear import Block, ForwardContext, unchanged
from ..loader import Loader
from ..ops import Ops, Tensor
from ..site import Axis, Site
from .attention import SelfAttention
from .mlp import DenseMlp, SparseMlp
from .norm import RmsNorm


class Residual(NamedTuple):
    """The hidden states between two blocks. What one adds is kept apart, so that the next norm can fuse the sum."""

    hidden: Tensor
    pending: Tensor | None = None

    def total(self, ops: Ops) -> Tensor:
        return self.hidden if self.pending is None else ops.add(self.hidden, self.pending)


Layer = Callable[[Residual, ForwardContext], Residual]


@dataclass(frozen=True, kw_only=True)
class NormNames:
    """What the checkpoint calls a layer's norms. None where there is no such norm."""

    before_mixer: str | None = "input_layernorm"
    after_mixer: str | None = None
    before_mlp: str | None = "post_attention_layernorm"
    after_mlp: str | None = None


@dataclass(frozen=True)
class LayerSpec:
    mixer: SelfAttention  # what lets tokens see each other
    mlp: DenseMlp | SparseMlp
    norms: NormNames = NormNames()
    residual_scale: float = 1.0  # of what the mixer and the MLP add

    @property
    def sites(self) -> tuple[Site, ...]:
        return (*self.mixer.sites, *self.mlp.sites)

    def build(self, loader: Loader, prefix: str, norm: RmsNorm) -> Layer:
        def around(block: Block, before: str | None, after: str | None) -> Layer:
            return self._residual(loader, norm, block, before and f"{prefix}.{before}", after and f"{prefix}.{after}")

        mixer = around(self.mixer.build(loader, prefix, norm), self.norms.before_mixer, self.norms.after_mixer)
        mlp = around(self.mlp.build(loader, prefix), self.norms.before_mlp, self.norms.after_mlp)
        return lambda residual, context: mlp(mixer(residual, context), context)

    def _residual(self, loader: Loader, norm: RmsNorm, block: Block, before: str | None, after: str | None) -> Layer:
        """A block between the norms of those names, whose result is added to the hidden states."""
        ops = loader.ops
        scale = self.residual_scale
        features = Axis(self.mixer.hidden_size)
        norm_before = norm.build(loader, before, features) if before else unchanged
        add_norm = norm.build_with_add(loader, before, features) if before else None
        norm_after = norm.build(loader, after, features) if after else unchanged

        def forward(residual: Residual, context: ForwardContext) -> Residual:
            if add_norm and residual.pending is not None:
                inputs, hidden = add_norm(residual.hidden, residual.pending)
            else:
                hidden = residual.total(ops)
                inputs = norm_before(hidden)
            change = norm_after(block(inputs, context))
            return Residual(hidden, change if scale == 1 else ops.scale(change, scale))

        return forward
