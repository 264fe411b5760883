"""A GGUF's tensors, with what llama.cpp's converter did to them undone."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...errors import CheckpointError
from ..container import Weights
from ..quantized import Quantized, Weight, cut
from .config import ROPE_TENSORS, gguf_config
from .families import MODEL_MODULES, family_of
from .tensors import Stored, read_tensors

_NAME = re.compile(r"(?:blk\.(\d{1,9})\.)?(.*?)(\.weight|\.bias|)")
_MAX_TENSORS = 2**19  # once each expert's are counted


class GgufWeights(Weights):
    def __init__(self, model: Path) -> None:
        self._config = gguf_config(model)
        header, stored = read_tensors(model)
        self.source = header.path
        self._family, _ = family_of(header.fields)
        self._tensors: dict[str, Stored] = {}
        for tensor in stored.values():
            for name, piece in self._renamed(tensor):
                if name in self._tensors:
                    raise tensor.error(f"has the same place in the model as {self._tensors[name].name}")
                if len(self._tensors) == _MAX_TENSORS:
                    raise tensor.error(f"takes the model past {_MAX_TENSORS} matrices")
                self._tensors[name] = piece

    @property
    def names(self) -> Collection[str]:
        return self._tensors.keys()

    def shape(self, name: str) -> tuple[int, ...]:
        return self._tensors[name].shape

    def load(self, name: str, part: tuple[slice, ...]) -> Weight | Quantized:
        tensor = self.view(name, part)
        return tensor.detached() if isinstance(tensor, Quantized) else np.require(tensor, requirements=["C", "W"])

    def view(self, name: str, part: tuple[slice, ...]) -> Weight | Quantized:
        tensor = self._tensors[name]
        rows = part[0] if part else slice(None)
        if (order := self._row_order(name)) is None:
            blocks = tensor.view(*rows.indices(tensor.shape[0])[:2])
        else:
            wanted = order[rows]
            blocks = tensor.view(int(wanted.min()), int(wanted.max()) + 1).take(wanted - wanted.min(), axis=0)
        if self._family.norm_offset and name.endswith("norm.weight") and not tensor.type.decoder:
            blocks = blocks.astype(np.float32) - np.float32(self._family.norm_offset)
        return cut(tensor.type.decode(blocks), (slice(None), *part[1:]))

    def error(self, name: str, problem: str) -> CheckpointError:
        if name not in self._tensors:
            return super().error(name, problem)
        return self._tensors[name].error(problem.replace("config.json", "metadata"))

    def _renamed(self, tensor: Stored) -> Iterator[tuple[str, Stored]]:
        """A tensor under transformers' name, or each expert's matrix of a stack under its own."""
        match = _NAME.fullmatch(tensor.name)
        assert match is not None
        layer, own_name, kind = match.groups()
        if tensor.name in ROPE_TENSORS or (layer and int(layer) >= self._config.count("num_hidden_layers")):
            return
        module = self._family.module(own_name) if layer else MODEL_MODULES.get(own_name)
        if module is None:
            raise tensor.error("is no part of the model that the metadata describes")
        name = (f"model.layers.{layer}." if layer else "") + module + kind
        if "{}" not in name:
            yield name, tensor
            return
        experts = self._config.get("num_local_experts", int, 0)
        if len(tensor.shape) != 3 or tensor.shape[0] != experts:
            raise tensor.error(f"is {list(tensor.shape)}, and not a matrix for each of {experts} experts")
        yield from ((name.format(expert), tensor.item(expert)) for expert in range(experts))

    def _row_order(self, name: str) -> NDArray[np.intp] | None:
        """Where each of transformers' rows is stored, if that is elsewhere.

        Putting them back, and not just running another rope, is what lets an adapter of the original model fit.
        """
        queries, keys = self._config.count("num_attention_heads"), self._config.count("num_key_value_heads")
        heads = {"q_proj": queries, "k_proj": keys, "qkv_proj": queries + keys}.get(name.split(".")[-2])
        if not (heads and self._family.interleaves_rope):
            return None
        order = np.arange(self.shape(name)[0])
        rows = heads * self._config.count("head_dim")
        if len(order) < rows or self._config.count("head_dim") % 2:
            raise self.error(name, f"has {len(order)} rows, which are not {heads} heads of whole pairs")
        turned = order[:rows]
        turned[:] = turned.reshape(heads, -1, 2).swapaxes(1, 2).flatten()
        return order
