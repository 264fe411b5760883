"""MLPs: one that every token takes, and a mixture of experts."""

from dataclasses import dataclass

from ..linear import Block, ForwardContext
from ..loader import Loader
from ..operands import Gating, Routing, Tensor, is_gated
from ..ops import Experts
from ..site import Axis, Site, Split
from .router import RouterSpec


@dataclass(frozen=True)
class MlpNames:
    """What the checkpoint calls an MLP, after the layer's prefix, and its matrices. `{}` is an expert's number."""

    block: str = "mlp"
    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"


@dataclass(frozen=True, kw_only=True)
class _Mlp:
    hidden_size: int
    intermediate_size: int
    activation: Gating
    bias: bool = False
    names: MlpNames = MlpNames()

    def _matrices(self, hidden_size: int, split: Split, routing: Routing | None = None) -> tuple[Site, Site]:
        names, gated = self.names, is_gated(self.activation)
        hidden, inner = Axis(hidden_size), Axis(self.intermediate_size, split=split)
        first = {f"{names.block}.{name}": inner for name in ((names.gate, names.up) if gated else (names.up,))}
        return (
            Site(first, hidden, self.bias, fused=f"{names.block}.gate_up_proj" if gated else None, routing=routing),
            Site({f"{names.block}.{names.down}": hidden}, inner, self.bias, routing=routing),
        )


@dataclass(frozen=True, kw_only=True)
class DenseMlp(_Mlp):
    output_gate: str | None = None  # a matrix with one output, whose sigmoid scales the result

    @property
    def sites(self) -> tuple[Site, ...]:
        matrices = self._matrices(self.hidden_size, Split.FEATURES)
        return (*matrices, Site({self.output_gate: Axis(1)}, Axis(self.hidden_size))) if self.output_gate else matrices

    def build(self, loader: Loader, prefix: str, *, reduce: bool = True) -> Block:
        """Without `reduce`, the result is this rank's term of the sum."""
        ops = loader.ops
        gate_up, down, *others = (loader.linear(prefix, site, reduce=reduce) for site in self.sites)
        gate = ops.gate(self.activation, down.inputs)

        def forward(hidden: Tensor, context: ForwardContext) -> Tensor:
            result = down(gate(gate_up(hidden, context)), context)
            for output_gate in others:
                result = ops.multiply(result, ops.activate(output_gate(hidden, context), "sigmoid"))
            return result

        return forward


@dataclass(frozen=True)
class ExpertLatent:
    """Narrower features for the routed experts to work on, and the names of the matrices into and out of them."""

    size: int
    into: str
    out_of: str


@dataclass(frozen=True, kw_only=True)
class SparseMlp(_Mlp):
    """Its `intermediate_size`, `bias` and `names` are those of each routed expert."""

    router: RouterSpec
    names: MlpNames = MlpNames("mlp.experts.{}")
    shared: DenseMlp | None = None  # experts that every token takes, side by side
    latent: ExpertLatent | None = None

    @property
    def expert_sites(self) -> tuple[Site, Site]:
        width = self.latent.size if self.latent else self.hidden_size
        return self._matrices(width, Split.EXPERT_FEATURES, self.router.routing)

    @property
    def sites(self) -> tuple[Site, ...]:
        return (self.router.site, *self.expert_sites, *self._latent_sites, *(self.shared.sites if self.shared else ()))

    def build(self, loader: Loader, prefix: str) -> Block:
        ops, all_reduce = loader.ops, loader.all_reduce
        route, experts = self.router.build(loader, prefix), self.build_experts(loader, prefix)
        latent = [loader.linear(prefix, site) for site in self._latent_sites]
        shared = self.shared and self.shared.build(loader, prefix, reduce=False)

        def forward(hidden: Tensor, context: ForwardContext) -> Tensor:
            if latent:
                into, out_of = latent
                result = out_of(experts(into(hidden, context), route(hidden)), context)
            else:
                result = experts(hidden, route(hidden))
            return all_reduce(ops.add(result, shared(hidden, context)) if shared else result)

        return forward

    def build_experts(self, loader: Loader, prefix: str) -> Experts:
        """The routed experts alone. They give this rank's term of the sum."""
        return loader.experts(prefix, *self.expert_sites, self.activation)

    @property
    def _latent_sites(self) -> tuple[Site, ...]:
        if self.latent is None:
            return ()
        hidden, latent = Axis(self.hidden_size), Axis(self.latent.size)
        return Site({self.latent.into: latent}, hidden), Site({self.latent.out_of: hidden}, latent)
