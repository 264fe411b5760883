"""A checkpoint's sentence-transformers settings: how its hidden states become one vector."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from ..errors import CheckpointError
from .fields import Fields
from .gguf import gguf_config, is_gguf
from .weights import open_weights, stays_inside

Floats = NDArray[Any]

SENTENCE_CONFIG = "config_sentence_transformers.json"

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


@dataclass(frozen=True)
class Dense:
    folder: Path
    inputs: int
    outputs: int
    has_bias: bool
    activation: Callable[[Floats], Floats]

    @cached_property
    def parameters(self) -> tuple[Floats, Floats]:
        """The weight and the bias. They are read late, so that settings can be checked before they are fetched."""
        with open_weights(self.folder) as weights:
            weight = weights.read("linear.weight", self.outputs, self.inputs)
            bias = weights.read("linear.bias", self.outputs) if self.has_bias else np.zeros(self.outputs)
        return weight.astype(np.float32), bias.astype(np.float32)


@dataclass(frozen=True)
class SentenceSettings:
    modes: tuple[str, ...]
    dense: tuple[Dense, ...] = ()
    normalise: bool = False
    max_length: int | None = None

    @property
    def last_token_only(self) -> bool:
        return self.modes == ("lasttoken",)

    def pool(self, states: Floats) -> NDArray[np.float32]:
        vector = np.concatenate([_MODES[mode][1](states) for mode in self.modes])
        for layer in self.dense:
            weight, bias = layer.parameters
            vector = layer.activation(weight @ vector + bias)
        return np.asarray(vector / max(np.linalg.norm(vector), 1e-12) if self.normalise else vector, np.float32)


class Module(msgspec.Struct):
    path: str
    type: str

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2]


def other_sentence_kind(folder: Path) -> str | None:
    """What sentence-transformers saved here, if it is no dense embedding model: a CrossEncoder, say."""
    kind: str = Fields.read(folder / SENTENCE_CONFIG, optional=True).get("model_type", str, "SentenceTransformer")
    return None if kind == "SentenceTransformer" else kind


def read_modules(folder: Path, kind: str | None = None) -> list[Module] | None:
    """The modules of a dense embedding model, or of one of that other `kind`. None for any other checkpoint."""
    if not (file := folder / "modules.json").exists() or other_sentence_kind(folder) != kind:
        return None
    try:
        modules = msgspec.json.decode(file.read_bytes(), type=list[Module])
    except (OSError, msgspec.DecodeError) as error:
        raise CheckpointError(f"{file}: not a list of modules: {error}") from None
    for module in modules:
        if module.path not in ("", ".") and not stays_inside(module.path):
            raise CheckpointError(f"{file}: the path {module.path!r} is not inside the model's folder")
    return modules


def read_sentence_settings(folder: Path, hidden_size: int) -> SentenceSettings | None:
    if is_gguf(folder):
        mode = gguf_config(folder).get("pooling_mode", str, None)
        return SentenceSettings((mode,), normalise=True) if mode else None
    if (modules := read_modules(folder)) is None:
        return None
    file = folder / "modules.json"
    kinds = [module.kind for module in modules]
    normalise = kinds[-1:] == ["Normalize"]
    if kinds[:2] != ["Transformer", "Pooling"] or set(kinds[2 : len(kinds) - normalise]) - {"Dense"}:
        raise CheckpointError(f"{file}: has {', '.join(kinds)}; supported: Transformer, Pooling, any Dense, Normalize")
    settings = SentenceSettings(_modes(Fields.read(folder / modules[1].path / "config.json")), normalise=normalise)
    size = hidden_size * len(settings.modes)
    for module in modules[2 : len(kinds) - normalise]:
        settings = replace(settings, dense=(*settings.dense, _dense(folder / module.path, size)))
        size = settings.dense[-1].outputs
    return replace(settings, max_length=max_length_of(folder))


def max_length_of(folder: Path) -> int | None:
    limit = Fields.read(folder / "tokenizer_config.json", optional=True).get("model_max_length", float, None)
    limit = Fields.read(folder / "sentence_bert_config.json", optional=True).get("max_seq_length", float, limit)
    return int(min(limit, 2**31)) if limit and limit > 0 else None


def _modes(config: Fields) -> tuple[str, ...]:
    named = config.get("pooling_mode", str | list[str], None)
    flagged = [mode for mode, (flag, _) in _MODES.items() if config.flag(f"pooling_mode_{flag}")]
    modes = tuple([named] if isinstance(named, str) else named or flagged or ["mean"])
    if unknown := set(modes) - set(_MODES):
        raise config.error("pooling_mode", f"is {unknown.pop()!r}; supported: {', '.join(_MODES)}")
    return modes


def _dense(folder: Path, inputs: int) -> Dense:
    config = Fields.read(folder / "config.json")
    activation = config.get("activation_function", str, "Tanh").rpartition(".")[2]
    if activation not in _ACTIVATIONS:
        raise config.error("activation_function", f"is {activation}; supported: {', '.join(_ACTIVATIONS)}")
    return Dense(folder, inputs, config.count("out_features"), config.flag("bias", True), _ACTIVATIONS[activation])
