"""The vision transformer that every family runs. It works a few patches at a time, so that steps can go between."""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..operands import AttentionShape, Function, Tensor
from ..ops import Ops
from .parts import Floats

Places = NDArray[np.int64]  # [patches, 2]: rows and columns

_SCORES_AT_ONCE = 2**26  # bounds a piece's time and, where attention holds its scores in full, its memory


class TowerLayer(NamedTuple):
    """What comes before attention, and after it. Both treat each patch alone."""

    project: Callable[[Tensor], Sequence[Tensor]]  # gives queries, keys and values
    finish: Callable[[Tensor, Tensor], Tensor]  # takes the hidden states, and attention's result


def pre_norm_layer(
    ops: Ops, size: int, norms: Sequence[Function], qkv: Function, output: Function, mlp: Function
) -> TowerLayer:
    def finish(hidden: Tensor, mixed: Tensor) -> Tensor:
        hidden = ops.add(hidden, output(mixed))
        return ops.add(hidden, mlp(norms[1](hidden)))

    return TowerLayer(lambda hidden: ops.split(qkv(norms[0](hidden)), [size] * 3), finish)


@dataclass(frozen=True, kw_only=True)
class Tower:
    ops: Ops
    embed: Function  # of patches
    positions: Callable[[Places, Places], Floats]  # what is added to that, from some places and the view's last
    angles: Callable[[Places], Floats] | None = None
    shape: AttentionShape
    layers: Sequence[TowerLayer]
    merger: Function  # from patches to the decoder's embeddings
    taps: Mapping[int, Function] = field(default_factory=dict)  # deepstack: further mergers, by the layer they follow

    def encode(
        self, patches: Callable[[Places], Floats], places: Places, per_token: int
    ) -> Generator[None, None, Floats]:
        """Yields after each piece of work, and returns `[1 + taps, tokens, features]`. Run it in `Ops.immediately`."""
        ops = self.ops
        rows = min(ops.tower_rows, _SCORES_AT_ONCE // (self.shape.heads * len(places)))
        rows = max(rows // per_token, 1) * per_token
        hidden, angles = [], []
        for some in np.split(places, range(rows, len(places), rows)):
            embedded = self.embed(ops.upload(patches(some)))
            hidden.append(ops.add(embedded, ops.upload(self.positions(some, places[-1]))))
            angles.append(self.angles and ops.upload(self.angles(some)))
            yield
        tapped = []
        for number, layer in enumerate(self.layers):
            yield from self._run_layer(layer, hidden, angles)
            if number in self.taps:
                tapped.append((yield from self._merge(self.taps[number], hidden)))
        return np.stack([(yield from self._merge(self.merger, hidden)), *tapped])

    def _run_layer(self, layer: TowerLayer, hidden: list[Tensor], angles: list[Tensor]) -> Generator[None, None, None]:
        """Replaces each piece of `hidden`."""
        ops = self.ops
        projected = []
        for piece, own_angles in zip(hidden, angles, strict=True):
            queries, keys, values = layer.project(piece)
            if own_angles is not None:
                queries, keys = ops.turn(queries, keys, own_angles, self.shape.head_size)
            projected.append((queries, keys, values))
            yield
        all_queries, all_keys, all_values = zip(*projected, strict=True)
        attend = ops.full_attention(self.shape, all_keys, all_values)
        for index, queries in enumerate(all_queries):
            hidden[index] = layer.finish(hidden[index], attend(queries))
            ops.wait_for(hidden[index])  # or else an accelerator would have the whole tower queued ahead of a step
            yield

    def _merge(self, merger: Function, hidden: list[Tensor]) -> Generator[None, None, Floats]:
        merged = []
        for piece in hidden:
            merged.append(self.ops.download(merger(piece)))
            yield
        return np.concatenate(merged)
