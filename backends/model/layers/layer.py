"""A decoder's layer: a mixer and then an MLP, or only one of them, each added to the hidden states."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ..linear import Block, ForwardContext, unchanged
from ..loader import Loader
from ..operands import Function, Tensor
from ..ops import Ops
from ..site import Axis, Site
from .attention import SelfAttention
from .latent import LatentAttention
from .mlp import DenseMlp, SparseMlp
from .norm import RmsNorm
from .recurrent import RecurrentMixer
from .side_by_side import SideBySideMlp


class Residual(NamedTuple):
    """The hidden states between two blocks. What one adds is kept apart, so that the next norm can fuse the sum."""

    hidden: Tensor
    pending: Tensor | None = None

    def total(self, ops: Ops) -> Tensor:
        return self.hidden if self.pending is None else ops.add(self.hidden, self.pending)


Layer = Callable[[Residual, ForwardContext], Residual]
Mixer = SelfAttention | LatentAttention | RecurrentMixer


@dataclass(frozen=True, kw_only=True)
class NormNames:
    """What the checkpoint calls a layer's norms. None where there is no such norm."""

    before_mixer: str | None = "input_layernorm"
    after_mixer: str | None = None
    before_mlp: str | None = "post_attention_layernorm"
    after_mlp: str | None = None


@dataclass(frozen=True)
class LayerSpec:
    mixer: Mixer | None  # what lets tokens see each other
    mlp: DenseMlp | SparseMlp | SideBySideMlp | None
    norms: NormNames = NormNames()
    residual_scale: float = 1.0  # of what the mixer and the MLP add

    @property
    def sites(self) -> tuple[Site, ...]:
        return tuple(site for part in (self.mixer, self.mlp) if part for site in part.sites)

    @property
    def attention(self) -> SelfAttention | LatentAttention | None:
        """The mixer, if it caches keys and values."""
        return None if isinstance(self.mixer, RecurrentMixer) else self.mixer

    def build(self, loader: Loader, prefix: str, norm: RmsNorm, *, is_first: bool) -> Layer:
        """Builds the layer. The first on a device takes hidden states with nothing pending."""
        ops, scale = loader.ops, self.residual_scale
        features = Axis(next(part.hidden_size for part in (self.mixer, self.mlp) if part))

        def plain_norm(name: str | None) -> Function:
            return norm.build(loader, f"{prefix}.{name}", features) if name else unchanged

        def with_residual(block: Block, before: str | None, after: str | None, *, has_pending: bool) -> Layer:
            """The block between the norms of those names, with its result added to the hidden states."""
            add_norm = norm.build_with_add(loader, f"{prefix}.{before}", features) if before and has_pending else None
            norm_before = unchanged if add_norm else plain_norm(before)
            norm_after = plain_norm(after)

            def forward(residual: Residual, context: ForwardContext) -> Residual:
                if add_norm:
                    inputs, hidden = add_norm(residual.hidden, residual.pending)
                else:
                    hidden = residual.total(ops)
                    inputs = norm_before(hidden)
                change = norm_after(block(inputs, context))
                return Residual(hidden, change if scale == 1 else ops.scale(change, scale))

            return forward

        names = self.norms
        blocks: list[Layer] = []
        if self.mixer:
            mixer = self.mixer.build(loader, prefix, norm)
            blocks.append(with_residual(mixer, names.before_mixer, names.after_mixer, has_pending=not is_first))
        if self.mlp:
            mlp, has_pending = self.mlp.build(loader, prefix), bool(blocks) or not is_first
            blocks.append(with_residual(mlp, names.before_mlp, names.after_mlp, has_pending=has_pending))

        def run(residual: Residual, context: ForwardContext) -> Residual:
            for block in blocks:
                residual = block(residual, context)
            return residual

        return run
