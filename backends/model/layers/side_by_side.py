"""Gemma 4's mixture, in which a dense MLP and the experts each have norms of their own."""

from dataclasses import dataclass

import numpy as np

from ..linear import Block, ForwardContext
from ..loader import Loader
from ..operands import Tensor
from ..site import Axis, Site
from .mlp import DenseMlp, SparseMlp
from .norm import RmsNorm


@dataclass(frozen=True)
class SideBySideMlp:
    """The sum of a dense MLP and experts. Each has a norm before and after it, and the router one of its own."""

    dense: DenseMlp
    sparse: SparseMlp
    norm: RmsNorm

    @property
    def hidden_size(self) -> int:
        return self.dense.hidden_size

    @property
    def sites(self) -> tuple[Site, ...]:
        return (*self.dense.sites, *self.sparse.sites)

    def build(self, loader: Loader, prefix: str) -> Block:
        ops, all_reduce, features = loader.ops, loader.all_reduce, Axis(self.hidden_size)
        before_dense, after_dense, before_experts, after_experts = (
            self.norm.build(loader, f"{prefix}.{side}_feedforward_layernorm{suffix}", features)
            for side, suffix in (("pre", ""), ("post", "_1"), ("pre", "_2"), ("post", "_2"))
        )
        gains = loader.read(f"{prefix}.router.scale", features).astype(np.float32)
        before_router = ops.norm(gains * np.float32(features.count**-0.5), self.norm.eps)
        dense, route = self.dense.build(loader, prefix), self.sparse.router.build(loader, prefix)
        experts = self.sparse.build_experts(loader, prefix)

        def forward(hidden: Tensor, context: ForwardContext) -> Tensor:
            routed = all_reduce(experts(before_experts(hidden), route(before_router(hidden))))
            return ops.add(after_dense(dense(before_dense(hidden), context)), after_experts(routed))

        return forward
