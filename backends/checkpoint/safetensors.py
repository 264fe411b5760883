"""The tensors of open safetensors files, as they are stored."""

import json
import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ..errors import CheckpointError
from .container import Weights
from .mapping import MappedFile
from .names import plain_name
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


class Safetensors(Weights):
    def __init__(self, source: Path, files: dict[Path, Any], family: str = "") -> None:
        self.source = source
        self._places = {
            plain_name(name, family): (path, file, name)
            for path, file in files.items()
            for name in file.keys()  # noqa: SIM118  # not a mapping
        }
        self._files: dict[Path, tuple[MappedFile, dict[str, range]]] = {}  # with where each tensor lies

    @property
    def names(self) -> Collection[str]:
        return self._places.keys()

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._header(name).get_shape())

    def dtype(self, name: str) -> str:
        return str(self._header(name).get_dtype())

    def load(self, name: str, part: tuple[slice, ...]) -> Weight:
        return self.view(name, part).copy()

    def view(self, name: str, part: tuple[slice, ...]) -> Weight:
        tensor = self.mapped(name, FLOATS)
        return tensor[part] if part else tensor

    def array(self, name: str, dtypes: Collection[str], index: int | None = None) -> NDArray[Any]:
        """A tensor in one of `dtypes`, or one `index` of it."""
        return self.mapped(name, dtypes)[... if index is None else (index, ...)].copy()

    def require(self, name: str, dtypes: Collection[str]) -> None:
        if self.dtype(name) not in dtypes:
            raise self.error(name, f"is {self.dtype(name)}; supported: {', '.join(dtypes)}")

    def error(self, name: str, problem: str) -> CheckpointError:
        if name not in self._places:
            return super().error(name, problem)
        path, _, stored_name = self._places[name]
        return CheckpointError(f"{path}: tensor {stored_name} {problem}")

    def mapped(self, name: str, dtypes: Collection[str]) -> NDArray[Any]:
        """A view of the file. The library cannot give FP8 to NumPy, and would keep every page that it has read."""
        self.require(name, dtypes)
        path, _, stored_name = self._places[name]
        if path not in self._files:
            self._files[path] = MappedFile(path), read_header(path)
        file, places = self._files[path]
        dtype, shape = np.dtype(_DTYPES[self.dtype(name)]), self.shape(name)
        data = file.view(stored_name, places[stored_name].start, math.prod(shape) * dtype.itemsize)
        tensor: NDArray[Any] = data.view(dtype)
        return tensor.reshape(shape)

    def _header(self, name: str) -> Any:
        if name not in self._places:
            raise self.error(name, "is missing")
        _, file, stored_name = self._places[name]
        return file.get_slice(stored_name)


def read_header(path: Path) -> dict[str, range]:
    """Where each tensor lies, in a file whose header the library has checked."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    return {name: range(*(8 + length + edge for edge in entry["data_offsets"])) for name, entry in header.items()}
