"""Checkpoints that hold all of a layer's experts in one tensor, shown as if each expert had its own."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import CheckpointError
from .safetensors import Safetensors

_MAX_EXPERTS = 4096
# What follows a stack's name, and what the same tensor is called in a module of its own.
_KINDS = {
    "": "weight",
    "_bias": "bias",
    "_scale_inv": "weight_scale_inv",
    "_activation_scale": "activation_scale",
}
_STACK = re.compile(rf"(.*\.experts)\.(gate_up_proj|up_proj|down_proj|w2)({'|'.join(_KINDS)})")
_ALTERNATING = {"gate_proj": slice(0, None, 2), "up_proj": slice(1, None, 2)}


class _Piece(NamedTuple):
    stack: str
    expert: int
    transposed: bool
    rows: slice


class Unstacked(Safetensors):
    """`experts.gate_up_proj` becomes `experts.0.gate_up_proj.weight` and so on, each `[outputs, inputs]`."""

    def __init__(self, source: Path, files: dict[Path, Any], family: str) -> None:
        super().__init__(source, files, family)
        alternating = family == "gpt_oss"  # the outputs of gate and up come by turns, and not one after the other
        self._pieces: dict[str, _Piece] = {}
        self._names = dict.fromkeys(super().names)
        for stack in filter(None, map(_STACK.fullmatch, super().names)):
            self._unstack(stack, alternating)

    @property
    def names(self) -> Collection[str]:
        return self._names.keys()

    def shape(self, name: str) -> tuple[int, ...]:
        if (piece := self._pieces.get(name)) is None:
            return super().shape(name)
        return _arranged(np.broadcast_to(0, super().shape(piece.stack)[1:]), piece).shape

    def dtype(self, name: str) -> str:
        return super().dtype(self._stored(name))

    def mapped(self, name: str, dtypes: Collection[str]) -> NDArray[Any]:
        if (piece := self._pieces.get(name)) is None:
            return super().mapped(name, dtypes)
        return _arranged(super().mapped(piece.stack, dtypes)[piece.expert], piece)

    def error(self, name: str, problem: str) -> CheckpointError:
        if name in self._pieces:
            problem = f"holds {name}, which {problem}"
        return super().error(self._stored(name), problem)

    def _stored(self, name: str) -> str:
        return self._pieces[name].stack if name in self._pieces else name

    def _unstack(self, stack: re.Match[str], alternating: bool) -> None:
        name, (block, module, kind) = stack[0], stack.groups()
        shape = self.shape(name)
        if not shape or shape[0] > _MAX_EXPERTS:
            raise self.error(name, f"is {list(shape)}, which is no stack of up to {_MAX_EXPERTS} experts")
        transposed = len(shape) == 3 and self._has_inputs_first(block)
        parts = _ALTERNATING if alternating and module == "gate_up_proj" else {module: slice(None)}
        pieces = {
            f"{block}.{expert}.{part}.{_KINDS[kind]}": _Piece(name, expert, transposed, rows)
            for expert in range(shape[0])
            for part, rows in parts.items()
        }
        if not self._names.keys() & pieces.keys():  # or else it stays in sight, for the loader to refuse
            del self._names[name]
            self._names |= dict.fromkeys(pieces)
            self._pieces |= pieces

    def _has_inputs_first(self, block: str) -> bool:
        """gpt-oss and Qwen3-VL have `[E, H, 2I]` and `[E, I, H]`. Either shape alone can be ambiguous, but not both."""
        names = f"{block}.gate_up_proj", f"{block}.down_proj"
        if not all(map(super().names.__contains__, names)):
            return False
        gate_up, down = map(super().shape, names)
        return len(down) == 3 and gate_up[1:] == (down[2], 2 * down[1])


def _arranged(stored: NDArray[Any], piece: _Piece) -> NDArray[Any]:
    return np.atleast_1d(stored.T if piece.transposed else stored)[piece.rows]
