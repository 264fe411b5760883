from dataclasses import dataclass

from ..loader import Loader
from ..operands import Function
from ..ops import AddNorm
from ..site import Axis


@dataclass(frozen=True)
class RmsNorm:
    eps: float
    offset: float = 0.0  # added to the stored weights

    def build(self, loader: Loader, name: str, axis: Axis) -> Function:
        return loader.rms_norm(name, axis, self.eps, self.offset)

    def build_with_add(self, loader: Loader, name: str, axis: Axis) -> AddNorm:
        return loader.ops.add_norm(loader.norm_weight(name, axis, self.offset), self.eps)
