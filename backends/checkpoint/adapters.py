"""Reads a PEFT LoRA adapter."""

import hashlib
import json
import re
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from ..errors import CheckpointError
from .adapter_patterns import first_matches
from .container import Weights
from .fields import Fields
from .quantized import Weight
from .side_models import is_side_model
from .weights import open_file

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
MAX_RANK = 512
MAX_CONFIG_BYTES = 2**20
MAX_CONFIG_DEPTH = 16
MAX_HEADER_BYTES = 2 * 2**20  # several times what a model of 126 layers needs

_TENSOR = re.compile(r"base_model\.model\.(?:.*\.)?(layers\.\d+\.[\w.]{1,200})\.lora_([AB])\.weight")
_UNSUPPORTED = (
    "use_dora",
    "lora_bias",
    "modules_to_save",
    "fan_in_fan_out",
    "layer_replication",
    "alora_invocation_tokens",
)
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


class LowRank(NamedTuple):
    """Adds `up @ down` to a matrix. The adapter's scaling is part of `up`."""

    down: Weight
    up: Weight


def adapter_digest(folder: Path) -> bytes:
    """Digests its content, so that the prefix cache never mistakes one adapter for another of the same name."""
    digest = hashlib.blake2b()
    for path in (folder / CONFIG, folder / WEIGHTS):
        own = hashlib.blake2b()
        with _regular_file(path) as file:
            while chunk := file.read(2**20):
                own.update(chunk)
        digest.update(own.digest())
    return digest.digest()


def check_limits(folder: Path) -> None:
    """Refuses files that would cost too much to read. It needs no model, so it can run beside the device's steps."""
    config = _read_config(folder / CONFIG)
    with _open_weights(folder / WEIGHTS) as weights:
        _own_alphas(config, (_peft_name(name) for name in _text_tensors(weights) if _TENSOR.fullmatch(name)))


def check_adapter_config(folder: Path) -> None:
    """Refuses what `read_adapter` would, as far as the config alone tells."""
    config = _read_config(folder / CONFIG)
    _refuse_other_kinds(config)
    _scaling(config)
    _own_alphas(config, ())


def read_adapter(folder: Path, shapes: Mapping[str, tuple[int, int]], largest: float) -> dict[str, LowRank]:
    """Reads an adapter's pairs, by module. `shapes` has the outputs and inputs of each that can be adapted."""
    config = _read_config(folder / CONFIG)
    _refuse_other_kinds(config)
    usual_alpha, rank_power = _scaling(config)
    updates = {}
    with _open_weights(folder / WEIGHTS) as weights:
        pairs: dict[str, dict[str, str]] = {}
        for name in _text_tensors(weights):
            module, half = _module_of(name)
            if module not in shapes:
                raise CheckpointError(
                    f"{folder / WEIGHTS}: tensor {name} adapts no attention or MLP matrix of this model that takes "
                    "an adapter; routers, routed experts and latent attention's kv_b_proj take none"
                )
            pairs.setdefault(module, {})[half] = name
        alphas = _own_alphas(config, map(_peft_name, _text_tensors(weights)))
        for module, names in pairs.items():
            if len(names) < 2 or not 0 < (rank := (*weights.shape(names["A"]), 0)[0]) <= MAX_RANK:
                raise CheckpointError(f"{folder / WEIGHTS}: {module} needs lora_A and lora_B, of rank 1 to {MAX_RANK}")
            outputs, inputs = shapes[module]
            down = weights.read(names["A"], rank, inputs).astype(np.float32)
            up = weights.read(names["B"], outputs, rank).astype(np.float32)
            scaling = alphas.get(_peft_name(names["A"]), usual_alpha) / rank**rank_power
            # An infinity would spoil other adapters' rows too.
            if not (float(np.abs(down).max()) <= largest and float(np.abs(up).max()) * abs(scaling) <= largest):
                raise CheckpointError(f"{folder / WEIGHTS}: {module} holds values too large for the model's dtype")
            updates[module] = LowRank(down, up * np.float32(scaling))
    if not updates:
        raise CheckpointError(f"{folder / WEIGHTS}: holds no tensors of the text model")
    return updates


def _text_tensors(weights: Weights) -> list[str]:
    """peft matches names such as q_proj in a multimodal model's towers too."""
    return [name for name in weights.names if not is_side_model(name)]


def _module_of(tensor: str) -> tuple[str, str]:
    """The model's name for the module that a tensor adapts, and A or B. Both are empty for any other tensor."""
    match = _TENSOR.fullmatch(tensor)
    return (f"model.{match[1]}", match[2]) if match else ("", "")


def _peft_name(tensor: str) -> str:
    """What peft calls that module, under whatever prefix the model was loaded with. Its patterns match this."""
    return tensor.removeprefix("base_model.model.").rsplit(".", 2)[0]


def _refuse_other_kinds(config: Fields) -> None:
    if (kind := config.get("peft_type", str, "LORA")) != "LORA":
        raise config.error("peft_type", f"is {kind!r}; only LORA is supported")
    for name in _UNSUPPORTED:
        if config.values.get(name):
            raise config.error(name, "is not supported")
    if str(config.values.get("init_lora_weights")).lower().startswith(_CHANGE_THE_BASE):
        raise config.error("init_lora_weights", "changes the base weights; have peft save it as a plain LoRA adapter")


def _scaling(config: Fields) -> tuple[float, float]:
    """The usual alpha, and the power of the rank that it is divided by."""
    return config.number("lora_alpha", 8), 0.5 if config.flag("use_rslora") else 1


def _own_alphas(config: Fields, modules: Iterable[str]) -> dict[str, float]:
    """The alpha of each module that `alpha_pattern` names."""
    if not (alphas := config.get("alpha_pattern", dict[str, float], {})):
        return {}
    try:
        found = first_matches(tuple(alphas), tuple(sorted(set(modules))))
    except ValueError as error:
        raise config.error("alpha_pattern", str(error)) from None
    return {name: alphas[pattern] for name, pattern in found.items()}


def _read_config(path: Path) -> Fields:
    with _regular_file(path) as file:
        text = file.read(MAX_CONFIG_BYTES + 1)
    if len(text) > MAX_CONFIG_BYTES:
        raise CheckpointError(f"{path}: is over the limit of {MAX_CONFIG_BYTES >> 20} MiB")
    try:
        values = json.loads(text)
        too_deep = _nests_deeper(values, MAX_CONFIG_DEPTH)
    except RecursionError:
        too_deep = True
    except ValueError as error:
        raise CheckpointError(f"{path}: not valid JSON: {error}") from None
    if too_deep:
        raise CheckpointError(f"{path}: is nested over the limit of {MAX_CONFIG_DEPTH} levels")
    if not isinstance(values, dict):
        raise CheckpointError(f"{path}: expected a JSON object")
    return Fields(path, values)


def _nests_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_nests_deeper(child, levels - 1) for child in children)


def _open_weights(path: Path) -> AbstractContextManager[Weights]:
    with _regular_file(path) as file:
        header_bytes = int.from_bytes(file.read(8), "little")
    if header_bytes > MAX_HEADER_BYTES:
        raise CheckpointError(
            f"{path}: is not safetensors, or its header is over the limit of {MAX_HEADER_BYTES >> 20} MiB"
        )
    return open_file(path)


@contextmanager
def _regular_file(path: Path) -> Iterator[BinaryIO]:
    """Opening a FIFO would wait for a writer, and reading a device might never end."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise CheckpointError(f"{path}: is not a regular file")
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise CheckpointError(f"{path}: {error.strerror}") from None
