"""What chooses each token's experts."""

from dataclasses import dataclass

import numpy as np

from ...checkpoint import Weight
from ...checkpoint.quantized import dense
from ..loader import Loader
from ..operands import Routing
from ..ops import Router
from ..site import Axis, Site


@dataclass(frozen=True, kw_only=True)
class RouterSpec:
    """Names are the checkpoint's, after the layer's prefix."""

    hidden_size: int
    routing: Routing
    name: str = "mlp.gate"
    bias: bool = False  # of the logits
    selection_bias: str | None = None  # the tensor that sways the choice, and not the shares
    expert_scales: str | None = None  # the tensor with a factor for each expert's share
    scale: float = 1.0  # of every share
    in_float32: bool = False  # the logits, whatever the model's dtype

    @property
    def site(self) -> Site:
        return Site({self.name: Axis(self.routing.experts)}, Axis(self.hidden_size), self.bias)

    def build(self, loader: Loader, prefix: str) -> Router:
        """The result takes hidden states."""
        ops = loader.ops
        # The choice of experts is sensitive to rounding, so this matrix is never quantized.
        linear = ops.float32_linear if self.in_float32 else ops.exact_linear
        logits = linear(dense(loader.matrix(prefix, self.site)), loader.bias(prefix, self.site) if self.bias else None)
        scales = self._for_each_expert(loader, prefix, self.expert_scales)
        if self.scale != 1:
            scales = np.full(self.routing.experts, self.scale, np.float32) * (1 if scales is None else scales)
        route = ops.router(self.routing, self._for_each_expert(loader, prefix, self.selection_bias), scales)
        return lambda hidden: route(logits(hidden))

    def _for_each_expert(self, loader: Loader, prefix: str, tensor: str | None) -> Weight | None:
        if tensor is None:
            return None
        name = f"{prefix}.{tensor}"
        is_row = name in loader.weights and len(loader.weights.shape(name)) == 2  # as ERNIE stores it
        return loader.read(name, *[Axis(1)] * is_row, Axis(self.routing.experts)).ravel().astype(np.float32)
