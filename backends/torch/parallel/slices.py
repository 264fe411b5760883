"""A checkpoint as one rank sees it: that of the narrowed model, cut from the real one as it is read."""

import re

import numpy as np

from ...checkpoint import Weights
from ...model import Weight
from ...model.architecture import Architecture
from .layout import Layout

_EXPERT = re.compile(r"(model\.layers\.(\d+)\.mlp\.experts)\.(\d+)\.(.+)")
_VOCABULARY = ("model.embed_tokens.weight", "lm_head.weight")
_SUMMED = ("o_proj", "down_proj")  # cut by input, so that the ranks' outputs add up; the rest are cut by output

Piece = tuple[int, range]  # a projection's features, and those of them that this rank holds


class SlicedWeights(Weights):
    def __init__(self, whole: Weights, model: Architecture, layout: Layout) -> None:
        """`model` is the whole one."""
        vars(self).update(vars(whole))
        self._whole, self._model, self._layout = whole, model, layout

    def read(self, name: str, *shape: int, part: tuple[slice, ...] = ()) -> Weight:
        assert not part
        if name in _VOCABULARY:
            return self._vocabulary(name, shape)
        inner = self._model.intermediate_size
        if expert := _EXPERT.fullmatch(name):
            prefix, layer, index, rest = expert.groups()
            experts = self._model.layers[int(layer)].experts
            assert experts is not None
            if self._layout.whole_experts:  # this rank's are numbered from 0
                return self._whole.read(f"{prefix}.{self._layout.share(experts.count)[int(index)]}.{rest}", *shape)
            inner = experts.intermediate_size
        *_, module, kind = name.split(".")
        pieces = self._pieces(inner).get(module)
        if pieces is None:
            return self._whole.read(name, *shape)
        if module in _SUMMED and kind == "bias":  # it must enter the sum once
            bias = self._whole.read(name, *shape)
            return np.zeros_like(bias) if self._layout.column else bias
        return self._cut(name, shape, pieces, axis=1 if module in _SUMMED else 0)

    def _pieces(self, inner: int) -> dict[str, list[Piece]]:
        def piece(count: int, size: int) -> Piece:
            held = self._layout.share(count)
            return count * size, range(held.start * size, held.stop * size)

        model = self._model
        queries, keys = piece(model.heads, model.head_size), piece(model.kv_heads, model.head_size)
        features = piece(inner, 1)
        return {
            "q_proj": [queries],
            "k_proj": [keys],
            "v_proj": [keys],
            "qkv_proj": [queries, keys, keys],
            "o_proj": [queries],
            "gate_proj": [features],
            "up_proj": [features],
            "gate_up_proj": [features, features],
            "down_proj": [features],
        }

    def _cut(self, name: str, shape: tuple[int, ...], pieces: list[Piece], axis: int) -> Weight:
        stored = (*shape[:axis], sum(size for size, _ in pieces), *shape[axis + 1 :])
        cuts, offset = [], 0
        for size, held in pieces:
            part = (*[slice(None)] * axis, slice(offset + held.start, offset + held.stop))
            cuts.append(self._whole.read(name, *stored, part=part))
            offset += size
        return np.concatenate(cuts, axis) if len(cuts) > 1 else cuts[0]

    def _vocabulary(self, name: str, shape: tuple[int, ...]) -> Weight:
        held = self._layout.vocabulary(self._model)
        rows = self._whole.read(name, *shape, part=(slice(held.start, min(held.stop, shape[0])),))
        missing = len(held) - len(rows)
        return np.concatenate([rows, np.zeros((missing, shape[1]), rows.dtype)]) if missing else rows
