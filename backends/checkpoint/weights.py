"""Finds and opens the files that hold a model's weights."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from ..errors import CheckpointError
from .container import Weights
from .fields import Fields
from .formats import QuantizedWeights, read_format
from .gguf import GgufWeights, is_gguf
from .names import plain_name
from .safetensors import Safetensors
from .stacked import Unstacked

SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"

# ModelSlim's come first, since it may leave the original model's index beside them.
_MODELSLIM_ENDINGS = ("s", "_w8a8", "_w8a8_dynamic", "_w8a8_mix", "_w8a16")
_NAMES = (*(f"quant_model_weight{ending}" for ending in _MODELSLIM_ENDINGS), "model")


def main_file(exists: Callable[[str], bool]) -> str:
    """The file that holds all the weights, or else the index of their shards. `SINGLE_FILE` if there is neither."""
    names = (f"{name}.safetensors{ending}" for name in _NAMES for ending in ("", ".index.json"))
    return next(filter(exists, names), SINGLE_FILE)


@contextmanager
def open_weights(folder: Path) -> Iterator[Weights]:
    if is_gguf(folder):
        yield GgufWeights(folder)
        return
    source = _main_path(folder)
    if not source.exists():
        raise CheckpointError(f"{folder}: no {SINGLE_FILE} or {INDEX}")
    paths = weight_files(folder)
    config = Fields.read(folder / "config.json", optional=True)
    stored_as, family = read_format(config), config.get("model_type", str, "")
    with ExitStack() as stack:
        files = Unstacked(source, {path: stack.enter_context(_open(path)) for path in paths}, family)
        yield files if stored_as is None else QuantizedWeights(files, stored_as)


@contextmanager
def open_file(path: Path) -> Iterator[Weights]:
    with _open(path) as file:
        yield Safetensors(path, {path: file})


def weight_files(folder: Path) -> list[Path]:
    source = _main_path(folder)
    return [folder / name for name in shard_names(source)] if source.suffix == ".json" else [source]


def shard_names(path: Path) -> list[str]:
    """The files that an index names."""
    index = Fields.read(path)
    names = set(index.get("weight_map", dict[str, str]).values())
    for name in names:
        if not stays_inside(name):
            raise index.error("weight_map", f"names {name!r}, which is no file inside the model's folder")
    return sorted({Path(name).as_posix() for name in names})


def tensor_names(folder: Path) -> list[str]:
    """The checkpoint's tensors, from its index if it is sharded. Empty if a single file is yet to be fetched."""
    source = _main_path(folder)
    if source.suffix != ".json" and source.exists():
        with open_file(source) as weights:
            return list(weights.names)
    index = Fields.read(source, optional=True)
    return [plain_name(name) for name in index.get("weight_map", dict[str, str], {})]


def stays_inside(name: str) -> bool:
    """Whether a path that a model's own files give leads to something below the folder that it starts from."""
    path = Path(name)
    return bool(path.parts) and name.isprintable() and not path.is_absolute() and ".." not in path.parts


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="np")
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"{path}: cannot be read as safetensors: {error}") from None


def _main_path(folder: Path) -> Path:
    return folder / main_file(lambda name: (folder / name).exists())
