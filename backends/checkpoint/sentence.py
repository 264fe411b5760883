"""A checkpoint's sentence-transformers settings: how its hidden states become one vector."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from ..errors import CheckpointError
from .architecture import Architecture
from .fields import Fields
from .weights import open_weights

Floats = NDArray[Any]

# In the order in which they are joined, each with its flag in the older layout.
_MODES: dict[str, tuple[str, Callable[[Floats], Floats]]] = {
    "cls": ("cls_token", lambda states: states[0]),
    "max": ("max_tokens", lambda states: states.max(axis=0)),
    "mean": ("mean_tokens", lambda states: states.mean(axis=0)),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda states: states.sum(axis=0) / len(states) ** 0.5),
    "weightedmean": ("weightedmean_tokens", lambda states: np.average(states, 0, np.arange(1, len(states) + 1))),
    "lasttoken": ("lasttoken", lambda states: states[-1]),
}
_ACTIVATIONS: dict[str, Callable[[Floats], Floats]] = {"Tanh": np.tanh, "Identity": np.asarray}


class Dense(NamedTuple):
    weight: Floats
    bias: Floats
    activation: Callable[[Floats], Floats]


@dataclass(frozen=True)
class SentenceSettings:
    modes: tuple[str, ...]
    dense: tuple[Dense, ...] = ()
    normalise: bool = False
    max_length: int | None = None

    def needs_whole_prompts(self, architecture: Architecture) -> bool:
        return architecture.encoder is not None or self.modes != ("lasttoken",)

    def pool(self, states: Floats) -> NDArray[np.float32]:
        vector = np.concatenate([_MODES[mode][1](states) for mode in self.modes])
        for layer in self.dense:
            vector = layer.activation(layer.weight @ vector + layer.bias)
        return np.asarray(vector / max(np.linalg.norm(vector), 1e-12) if self.normalise else vector, np.float32)


class _Module(msgspec.Struct):
    path: str
    type: str


def read_sentence_settings(folder: Path, hidden_size: int) -> SentenceSettings | None:
    if not (file := folder / "modules.json").exists():
        return None
    try:
        modules = msgspec.json.decode(file.read_bytes(), type=list[_Module])
    except (OSError, msgspec.DecodeError) as error:
        raise CheckpointError(f"{file}: not a list of modules: {error}") from None
    kinds = [module.type.rpartition(".")[2] for module in modules]
    normalise = kinds[-1:] == ["Normalize"]
    if kinds[:2] != ["Transformer", "Pooling"] or set(kinds[2 : len(kinds) - normalise]) - {"Dense"}:
        raise CheckpointError(f"{file}: has {', '.join(kinds)}; supported: Transformer, Pooling, any Dense, Normalize")
    settings = SentenceSettings(_modes(Fields.read(folder / modules[1].path / "config.json")), normalise=normalise)
    size = hidden_size * len(settings.modes)
    for module in modules[2 : len(kinds) - normalise]:
        settings = replace(settings, dense=(*settings.dense, _dense(folder / module.path, size)))
        size = len(settings.dense[-1].weight)
    limit = Fields.read(folder / "tokenizer_config.json", optional=True).get("model_max_length", float, None)
    limit = Fields.read(folder / "sentence_bert_config.json", optional=True).get("max_seq_length", float, limit)
    return replace(settings, max_length=int(min(limit, 2**31)) if limit and limit > 0 else None)


def _modes(config: Fields) -> tuple[str, ...]:
    named = config.get("pooling_mode", str | list[str], None)
    flagged = [mode for mode, (flag, _) in _MODES.items() if config.flag(f"pooling_mode_{flag}")]
    modes = tuple([named] if isinstance(named, str) else named or flagged or ["mean"])
    if unknown := set(modes) - set(_MODES):
        raise config.error("pooling_mode", f"is {unknown.pop()!r}; supported: {', '.join(_MODES)}")
    return modes


def _dense(folder: Path, inputs: int) -> Dense:
    config = Fields.read(folder / "config.json")
    activation, outputs = (
        config.get("activation_function", str, "Tanh").rpartition(".")[2],
        config.count("out_features"),
    )
    if activation not in _ACTIVATIONS:
        raise config.error("activation_function", f"is {activation}; supported: {', '.join(_ACTIVATIONS)}")
    with open_weights(folder) as weights:
        weight = weights.read("linear.weight", outputs, inputs).astype(np.float32)
        bias = weights.read("linear.bias", outputs) if config.flag("bias", True) else np.zeros(outputs)
    return Dense(weight, bias.astype(np.float32), _ACTIVATIONS[activation])
