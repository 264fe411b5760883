"""Reads a PEFT LoRA adapter."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..checkpoint import Fields
from ..checkpoint.weights import open_file
from ..errors import CheckpointError
from ..model import Weight

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
MAX_RANK = 512

_TENSOR = re.compile(r"base_model\.model\.(?:.*\.)?(layers\.\d+\.(?:self_attn|mlp)\.\w+)\.lora_([AB])\.weight")
_UNSUPPORTED = (
    "use_dora",
    "lora_bias",
    "modules_to_save",
    "fan_in_fan_out",
    "layer_replication",
    "alora_invocation_tokens",
)


class LowRank(NamedTuple):
    """Adds `up @ down` to a matrix. The adapter's scaling is part of `up`."""

    down: Weight
    up: Weight


def adapter_digest(folder: Path) -> bytes:
    """Of its content, so that the prefix cache never mistakes one adapter for another of the same name."""
    digest = hashlib.blake2b()
    for file in (folder / CONFIG, folder / WEIGHTS):
        try:
            digest.update(hashlib.blake2b(file.read_bytes()).digest())
        except OSError as error:
            raise CheckpointError(f"{file}: {error.strerror}") from None
    return digest.digest()


def read_adapter(folder: Path, shapes: Mapping[str, tuple[int, int]], largest: float) -> dict[str, LowRank]:
    """`shapes` has the outputs and inputs of each matrix that can be adapted, named from `layers.` on."""
    config = Fields.read(folder / CONFIG)
    if (kind := config.get("peft_type", str, "LORA")) != "LORA":
        raise config.error("peft_type", f"is {kind!r}; only LORA is supported")
    for name in _UNSUPPORTED:
        if config.values.get(name):
            raise config.error(name, "is not supported")
    if str(config.values.get("init_lora_weights")).lower().startswith(("pissa", "olora", "corda", "loftq", "lora_ga")):
        raise config.error("init_lora_weights", "changes the base weights; have peft save it as a plain LoRA adapter")
    alphas = config.get("alpha_pattern", dict[str, float], {})
    updates = {}
    with open_file(folder / WEIGHTS) as weights:
        pairs: dict[str, dict[str, str]] = {}
        for name in weights.names:
            if not (match := _TENSOR.fullmatch(name)) or match[1] not in shapes:
                raise CheckpointError(
                    f"{folder / WEIGHTS}: tensor {name} adapts no attention or MLP matrix of this model"
                )
            pairs.setdefault(match[1], {})[match[2]] = name
        for module, names in pairs.items():
            if len(names) < 2 or not 0 < (rank := (*weights.shape(names["A"]), 0)[0]) <= MAX_RANK:
                raise CheckpointError(f"{folder / WEIGHTS}: {module} needs lora_A and lora_B, of rank 1 to {MAX_RANK}")
            outputs, inputs = shapes[module]
            down = weights.read(names["A"], rank, inputs).astype(np.float32)
            up = weights.read(names["B"], outputs, rank).astype(np.float32)
            own = (alpha for pattern, alpha in alphas.items() if _matches(config, pattern, f"model.{module}"))
            scaling = next(own, config.number("lora_alpha", 8)) / (rank**0.5 if config.flag("use_rslora") else rank)
            # An infinity would spoil other adapters' rows too.
            if not (float(np.abs(down).max()) <= largest and float(np.abs(up).max()) * abs(scaling) <= largest):
                raise CheckpointError(f"{folder / WEIGHTS}: {module} holds values too large for the model's dtype")
            updates[module] = LowRank(down, up * np.float32(scaling))
    if not updates:
        raise CheckpointError(f"{folder / WEIGHTS}: holds no tensors")
    return updates


def _matches(config: Fields, pattern: str, module: str) -> bool:
    try:
        return re.fullmatch(rf"(.*\.)?({pattern})", module) is not None
    except re.error as error:
        raise config.error("alpha_pattern", f"is not valid: {error}") from None
