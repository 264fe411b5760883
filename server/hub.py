"""From MODEL, a folder or a Hugging Face name, to a folder."""

import contextlib
import logging
import re
from pathlib import Path

from ..backends import CheckpointError, StartupError
from ..backends.checkpoint import open_weights

logger = logging.getLogger(__name__)

_SMALL_FILES = ["*.json", "*.jinja"]
_WEIGHTS = [
    "model.safetensors",
    "model-*.safetensors",
    "model.safetensors-*.safetensors",
    "*_Dense/model.safetensors",
    "adapter_model.safetensors",
    "medusa_lm_head.safetensors",
]
_OTHER_FORMATS = ["onnx/*", "openvino/*", "original/*", "runs/*"]


def resolve_model(model: str, *, text_only: bool = False) -> Path:
    """A complete copy in the Hugging Face cache is used as it is, without asking the hub for a newer one."""
    if (folder := Path(model).expanduser()).is_dir():
        return folder
    if folder.exists():
        raise StartupError(f"{model} is a file; give the folder that holds config.json and the safetensors")
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", model):
        raise StartupError(f"{model} is not a folder, nor a Hugging Face name")
    return (_cached_text(model) if text_only else _cached_model(model)) or _download(model, text_only)


def _cached_text(name: str) -> Path | None:
    return _cached(name, "tokenizer.json", "tokenizer_config.json")


def _cached_model(name: str) -> Path | None:
    if folder := _cached(name, "config.json", "tokenizer.json"):
        with contextlib.suppress(CheckpointError), open_weights(folder):
            return folder
    return _cached(name, "adapter_config.json", "adapter_model.safetensors")


def _cached(name: str, first: str, second: str) -> Path | None:
    """The cached folder, if it holds both files."""
    from huggingface_hub import try_to_load_from_cache

    with contextlib.suppress(ValueError):
        file = try_to_load_from_cache(name, first)
        if isinstance(file, str) and (Path(file).parent / second).exists():
            return Path(file).parent
    return None


def _download(name: str, text_only: bool) -> Path:
    from huggingface_hub import snapshot_download

    logger.info("downloading %s", name)
    try:
        # The weights, or else the tokenizer, come last, so that a copy which has them has everything.
        last = ["tokenizer.json"] if text_only else _WEIGHTS
        snapshot_download(name, allow_patterns=_SMALL_FILES, ignore_patterns=[*_OTHER_FORMATS, *last])
        return Path(snapshot_download(name, allow_patterns=last))
    except Exception as error:  # which types the hub raises depends on its version and its HTTP library
        cause = " ".join(str(error).split())
        raise StartupError(f"{name} is not a folder, and could not be downloaded: {cause}") from None
