"""The tensors of open safetensors files, as they are stored."""

import json
import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

import ml_dtypes  # this also gives NumPy the bfloat16 type that safetensors asks it for
import numpy as np
from numpy.typing import NDArray

from ..errors import CheckpointError
from .container import Weights
from .quantized import Weight

FLOATS = ("BF16", "F16", "F32")

_DTYPES: dict[str, Any] = {
    "BF16": ml_dtypes.bfloat16,
    "F16": np.float16,
    "F32": np.float32,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "U8": np.uint8,
    "I8": np.int8,
    "I32": np.int32,
    "I64": np.int64,
}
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
            plain_name(name): (path, file, name)
            for path, file in files.items()
            for name in file.keys()  # noqa: SIM118  # not a mapping
        }
        self._offsets: dict[Path, dict[str, int]] = {}

    @property
    def names(self) -> Collection[str]:
        return self._places.keys()

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._header(name).get_shape())

    def dtype(self, name: str) -> str:
        return str(self._header(name).get_dtype())

    def load(self, name: str, part: tuple[slice, ...]) -> Weight:
        self.require(name, FLOATS)
        _, file, stored_name = self._places[name]
        is_whole = all(cut == slice(0, size) for cut, size in zip(part, self.shape(name), strict=False))
        tensor: Weight = file.get_tensor(stored_name) if is_whole else self._header(name)[part]
        return tensor

    def array(self, name: str, dtypes: Collection[str], index: int | None = None) -> NDArray[Any]:
        """A tensor in one of `dtypes`, or one `index` of it. The library cannot give FP8 to NumPy, so this reads it."""
        self.require(name, dtypes)
        path, _, stored_name = self._places[name]
        if path not in self._offsets:
            self._offsets[path] = _read_offsets(path)
        dtype = np.dtype(_DTYPES[self.dtype(name)])
        shape = self.shape(name) if index is None else self.shape(name)[1:]
        size = math.prod(shape) * dtype.itemsize
        offset = self._offsets[path][stored_name] + (index or 0) * size
        stored: NDArray[Any] = np.fromfile(path, np.uint8, size, offset=offset).view(dtype)
        return stored.reshape(shape)

    def require(self, name: str, dtypes: Collection[str]) -> None:
        if self.dtype(name) not in dtypes:
            raise self.error(name, f"is {self.dtype(name)}; supported: {', '.join(dtypes)}")

    def error(self, name: str, problem: str) -> CheckpointError:
        if name not in self._places:
            return super().error(name, problem)
        path, _, stored_name = self._places[name]
        return CheckpointError(f"{path}: tensor {stored_name} {problem}")

    def _header(self, name: str) -> Any:
        if name not in self._places:
            raise self.error(name, "is missing")
        _, file, stored_name = self._places[name]
        return file.get_slice(stored_name)


def plain_name(name: str) -> str:
    for nested, plain in _NESTINGS.items():
        if name.startswith(nested):
            return plain + name.removeprefix(nested)
    return name


def _read_offsets(path: Path) -> dict[str, int]:
    """Where each tensor starts, in a file whose header the library has checked."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    return {name: 8 + length + entry["data_offsets"][0] for name, entry in header.items() if name != "__metadata__"}
