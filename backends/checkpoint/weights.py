"""Safetensors files, single or sharded, read one checked tensor at a time."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  # gives NumPy the bfloat16 type that safetensors asks it for
from safetensors import SafetensorError, safe_open

from ..errors import CheckpointError
from .container import Weights
from .fields import Fields
from .quantized import Weight

SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"

_DTYPES = ("BF16", "F16", "F32")
# A model's tensors are nested differently when it is saved alone, under a head, or inside a multimodal one.
_NESTINGS = {
    "language_model.": "",
    "model.language_model.": "model.",
    "embed_tokens.": "model.embed_tokens.",
    "layers.": "model.layers.",
    "norm.": "model.norm.",
    "bert.": "",
    "distilbert.": "",
    "roberta.": "",
}


class Safetensors(Weights):
    def __init__(self, source: Path, files: dict[Path, Any]) -> None:
        self.source = source
        self._places = {
            _plain_name(name): (path, file, name)
            for path, file in files.items()
            for name in file.keys()  # noqa: SIM118  # not a mapping
        }

    @property
    def names(self) -> Collection[str]:
        return self._places.keys()

    def shape(self, name: str) -> tuple[int, ...]:
        _, file, stored_name = self._places[name]
        return tuple(file.get_slice(stored_name).get_shape())

    def load(self, name: str, part: tuple[slice, ...]) -> Weight:
        path, file, stored_name = self._places[name]
        header = file.get_slice(stored_name)
        if header.get_dtype() not in _DTYPES:
            raise CheckpointError(f"{path}: tensor {name} is {header.get_dtype()}; supported: {', '.join(_DTYPES)}")
        is_whole = all(cut == slice(0, size) for cut, size in zip(part, header.get_shape(), strict=False))
        tensor: Weight = file.get_tensor(stored_name) if is_whole else header[part]
        return tensor

    def error(self, name: str, problem: str) -> CheckpointError:
        path, _, stored_name = self._places[name]
        return CheckpointError(f"{path}: tensor {stored_name} {problem}")


@contextmanager
def open_weights(folder: Path) -> Iterator[Weights]:
    source = folder / SINGLE_FILE
    paths = [source]
    if not source.exists():
        source = folder / INDEX
        if not source.exists():
            raise CheckpointError(f"{folder}: no {SINGLE_FILE} or {INDEX}")
        paths = [folder / name for name in shard_names(folder)]
    with ExitStack() as stack:
        yield Safetensors(source, {path: stack.enter_context(_open(path)) for path in paths})


@contextmanager
def open_file(path: Path) -> Iterator[Weights]:
    with _open(path) as file:
        yield Safetensors(path, {path: file})


def shard_names(folder: Path) -> list[str]:
    """The files that the folder's index names."""
    index = Fields.read(folder / INDEX)
    names = set(index.get("weight_map", dict[str, str]).values())
    for name in names:
        if not stays_inside(name):
            raise index.error("weight_map", f"names {name!r}, which is no file inside the model's folder")
    return sorted({Path(name).as_posix() for name in names})


def tensor_names(folder: Path) -> list[str]:
    """The checkpoint's tensors, from its index if it is sharded. Empty if a single file is yet to be fetched."""
    if (folder / SINGLE_FILE).exists():
        with open_file(folder / SINGLE_FILE) as weights:
            return list(weights.names)
    index = Fields.read(folder / INDEX, optional=True)
    return [_plain_name(name) for name in index.get("weight_map", dict[str, str], {})]


def stays_inside(name: str) -> bool:
    """Whether a path that a model's own files give leads to something below the folder that it starts from."""
    path = Path(name)
    return bool(path.parts) and name.isprintable() and not path.is_absolute() and ".." not in path.parts


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="np")
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"{path}: cannot be read as safetensors: {error}") from None


def _plain_name(name: str) -> str:
    for nested, plain in _NESTINGS.items():
        if name.startswith(nested):
            return plain + name.removeprefix(nested)
    return name
