"""How a layer declares a matrix: its names in the checkpoint, its shape, and how ranks may split it."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass

from .operands import Routing


class Split(enum.Enum):
    """The things that parallelism deals out to ranks. The value names them in errors."""

    KV_HEADS = "KV heads"  # where there are fewer than ranks, neighbours hold the same one
    HEADS = "heads"
    SCAN_GROUPS = "key heads in a recurrent layer"
    CHANNELS = "channels in a convolution"
    FEATURES = "MLP features"
    EXPERTS = "experts"  # under expert parallelism
    EXPERT_FEATURES = "features in an expert"  # without it


@dataclass(frozen=True)
class Axis:
    """One dimension of a tensor: `count` units, such as heads, of `size` features each."""

    count: int
    size: int = 1
    split: Split | None = None  # ranks hold whole units; with None, every rank holds them all
    order: tuple[int, ...] | None = None  # rearranges each unit's features, from the checkpoint's order
    parts: tuple[int, ...] = ()  # then cuts each unit into runs of these sizes, and puts all units' like runs together

    @property
    def features(self) -> int:
        return self.count * self.size


@dataclass(frozen=True)
class Site:
    """A matrix of a layer. With several `outputs`, it is projections of one input that run as one product."""

    outputs: Mapping[str, Axis]  # by the checkpoint's name for the module, after the layer's prefix
    inputs: Axis
    bias: bool = False
    fused: str | None = None  # the module of a checkpoint that stores the outputs as one
    routing: Routing | None = None  # for a matrix that each expert has; `{}` in its names stands for the expert

    @property
    def expert_axis(self) -> Axis:
        return Axis(self.routing.experts, split=Split.EXPERTS) if self.routing else Axis(1)

    @property
    def axes(self) -> tuple[Axis, ...]:
        return (self.expert_axis, *self.outputs.values(), self.inputs)

    @property
    def weights_per_token(self) -> int:
        size = sum(axis.features for axis in self.outputs.values()) * self.inputs.features
        return size * (self.routing.per_token if self.routing else 1)
