"""Gated MLPs: one that every token takes, and a mixture of experts."""

from dataclasses import dataclass

from ...checkpoint.quantized import dense
from ..linear import Block
from ..loader import Loader
from ..ops import Activation, Routing
from ..site import Axis, Site, Split


@dataclass(frozen=True, kw_only=True)
class DenseMlp:
    hidden_size: int
    intermediate_size: int
    activation: Activation
    bias: bool = False

    @property
    def sites(self) -> tuple[Site, Site]:
        hidden, inner = Axis(self.hidden_size), Axis(self.intermediate_size, split=Split.FEATURES)
        return (
            Site({"mlp.gate_proj": inner, "mlp.up_proj": inner}, hidden, self.bias, fused="mlp.gate_up_proj"),
            Site({"mlp.down_proj": hidden}, inner, self.bias),
        )

    def build(self, loader: Loader, prefix: str) -> Block:
        gate_up, down = (loader.linear(prefix, site) for site in self.sites)
        gate = loader.ops.gate(self.activation, down.inputs)
        return lambda hidden, context: down(gate(gate_up(hidden, context)), context)


@dataclass(frozen=True, kw_only=True)
class ExpertNames:
    """What the checkpoint calls the block that holds the router and the experts, and an expert's matrices."""

    block: str = "mlp"
    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"


@dataclass(frozen=True, kw_only=True)
class SparseMlp:
    hidden_size: int
    intermediate_size: int  # of each expert
    activation: Activation
    routing: Routing
    names: ExpertNames = ExpertNames()

    @property
    def sites(self) -> tuple[Site, Site, Site]:
        names = self.names
        expert = f"{names.block}.experts.{{}}"
        hidden, inner = Axis(self.hidden_size), Axis(self.intermediate_size, split=Split.EXPERT_FEATURES)
        gate_up = {f"{expert}.{names.gate}": inner, f"{expert}.{names.up}": inner}
        return (
            Site({f"{names.block}.gate": Axis(self.routing.experts)}, hidden),
            Site(gate_up, hidden, fused=f"{expert}.gate_up_proj", routing=self.routing),
            Site({f"{expert}.{names.down}": hidden}, inner, routing=self.routing),
        )

    def build(self, loader: Loader, prefix: str) -> Block:
        router_site, gate_up, down = self.sites
        # The choice of experts is sensitive to rounding, so this matrix is never quantized.
        logits = loader.ops.exact_linear(dense(loader.matrix(prefix, router_site)))
        route = loader.ops.router(self.routing)
        experts = loader.experts(prefix, gate_up, down, self.activation)
        return lambda hidden, context: experts(hidden, route(logits(hidden)))
