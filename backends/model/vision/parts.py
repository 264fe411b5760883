"""Loads what towers are made of."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
from numpy.typing import NDArray

from ...checkpoint import Fields, Weight
from ...checkpoint.quantized import dense, take_rows
from ...machine.threads import check_interrupt
from ..families.common import MAX_LAYERS, read_activation
from ..loader import Loader
from ..operands import Activation, AttentionShape, Function, Tensor
from ..ops import Ops
from ..site import Axis, Site

Floats = NDArray[np.float32]
Order = NDArray[np.int64] | slice


class TowerLoader:
    def __init__(self, loader: Loader, *, quantizes: bool) -> None:
        """Without `quantizes`, plain matrices stay as they are, whatever happens to the decoder's."""
        self.ops = loader.ops
        self.whole = loader
        self._quantizes = quantizes

    def prefix_of(self, ending: str) -> str:
        """What stands before `ending` in a tensor's name. Releases of transformers nest towers differently."""
        for name in self.whole.weights.names:
            if name.endswith(ending):
                return name.removesuffix(ending)
        raise self.whole.weights.error(ending, "is missing")

    def read(self, name: str, *shape: int) -> Floats:
        return self.whole.read(name, *map(Axis, shape)).astype(np.float32)

    def linear(
        self,
        names: Sequence[str],
        outputs: int,
        inputs: int,
        *,
        bias: bool = True,
        exact: bool = False,
        order: Order = slice(None),
    ) -> Function:
        """One product for these modules, which have `outputs` each. `order` rearranges the result's features."""
        check_interrupt()
        prefix = names[0].rpartition(".")[0]
        site = Site({name.removeprefix(f"{prefix}."): Axis(outputs) for name in names}, Axis(inputs))
        matrix = take_rows(self.whole.matrix(prefix, site), order)
        offsets: Weight | None = self.whole.bias(prefix, site)[order] if bias else None
        if exact or not self._quantizes:
            return self.ops.exact_linear(np.require(dense(matrix), requirements="W"), offsets)
        return self.whole.place_linear(self.ops.quantize(matrix), offsets)

    def layer_norm(self, name: str, size: int, eps: float) -> Function:
        return self.ops.layer_norm(self.read(f"{name}.weight", size), self.read(f"{name}.bias", size), eps)

    def mlp(self, up: str, down: str, size: int, inner: int, activation: Activation) -> Function:
        ops, first, second = self.ops, self.linear([up], inner, size), self.linear([down], size, inner)
        return lambda tensor: second(ops.activate(first(tensor), activation))


def full_shape(heads: int, head_size: int, scale: float, kv_heads: int | None = None) -> AttentionShape:
    return AttentionShape(
        heads=heads, kv_heads=kv_heads or heads, head_size=head_size, scale=scale, window=None, group=0, causal=False
    )


def mean_of_rows(ops: Ops, tensor: Tensor, count: int, size: int) -> Tensor:
    """Of each `count` rows, which have `size` features."""
    return reduce(ops.add, ops.split(ops.join_rows(ops.scale(tensor, 1 / count), count), [size] * count))


def require_equal(processor: Fields, **sizes: int) -> None:
    for name, size in sizes.items():
        if processor.count(name, size) != size:
            raise processor.error(name, f"differs from the tower's, which is {size}")


def read_depth(config: Fields, field: str) -> int:
    if (count := config.count(field)) > MAX_LAYERS:
        raise config.error(field, f"is {count}, over the limit of {MAX_LAYERS}")
    return count


def read_head_size(config: Fields, heads_field: str) -> int:
    size, rest = divmod(config.count("hidden_size"), config.count(heads_field))
    if rest:
        raise config.error(heads_field, "does not divide hidden_size")
    return size


def read_tower_activation(config: Fields, field: str = "hidden_act") -> Activation:
    name = config.get(field, str, "gelu_pytorch_tanh")
    return "gelu" if name == "gelu" else read_activation(config.with_defaults(**{field: name}), field)


def axial_angles(places: NDArray[np.int64], head_size: int, theta: float) -> Floats:
    """For `Ops.turn`. Half of a head's pairs turn with the first of a patch's two places, and half with the second."""
    half = head_size // 2
    frequencies = (1 / theta ** (np.arange(0, half, 2) / half)).astype(np.float32)
    angles = (places[:, :, None].astype(np.float32) * frequencies).reshape(len(places), -1)
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=1)
