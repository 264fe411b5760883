"""A decoder's layer: a mixer and then an MLP, each added to the hidden states."""

from dataclasses import dataclass

from ..linear import Block, ForwardContext, unchanged
from ..loader import Loader
from ..ops import Tensor
from ..site import Axis, Site
from .attention import SelfAttention
from .mlp import DenseMlp, SparseMlp
from .norm import RmsNorm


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

    def build(self, loader: Loader, prefix: str, norm: RmsNorm) -> Block:
        ops, scale = loader.ops, self.residual_scale

        def residual(block: Block, *norm_names: str | None) -> Block:
            before, after = (
                norm.build(loader, f"{prefix}.{name}", Axis(self.mixer.hidden_size)) if name else unchanged
                for name in norm_names
            )

            def forward(hidden: Tensor, context: ForwardContext) -> Tensor:
                change = after(block(before(hidden), context))
                return ops.add(hidden, change if scale == 1 else ops.scale(change, scale))

            return forward

        mixer = residual(self.mixer.build(loader, prefix, norm), self.norms.before_mixer, self.norms.after_mixer)
        mlp = residual(self.mlp.build(loader, prefix), self.norms.before_mlp, self.norms.after_mlp)
        return lambda hidden, context: mlp(mixer(hidden, context), context)
