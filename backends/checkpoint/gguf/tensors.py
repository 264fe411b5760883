"""The tensors of a GGUF model, under the file's own names, checked against the files that hold them."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from ...errors import CheckpointError
from ..mapping import MappedFile
from .blocks import OTHER_TYPES, TYPES, TensorType
from .header import Entry, Header, read_header
from .paths import part_paths


@dataclass(frozen=True)
class Stored:
    file: MappedFile
    name: str
    shape: tuple[int, ...]
    type: TensorType
    position: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) // self.type.length * self.type.block.itemsize

    def item(self, index: int) -> "Stored":
        """One of the matrices in a stack."""
        return replace(self, shape=self.shape[1:], position=self.position + index * (self.nbytes // self.shape[0]))

    def view(self, start: int, stop: int) -> NDArray[Any]:
        """The blocks of those rows, in the file."""
        row_bytes = self.nbytes // self.shape[0]
        data = self.file.view(self.name, self.position + start * row_bytes, (stop - start) * row_bytes)
        shape = (stop - start, *self.shape[1:])
        return data.view(self.type.block).reshape(*shape[:-1], -1)

    def error(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.file.path}: tensor {self.name} {problem}")


def read_tensors(model: Path) -> tuple[Header, dict[str, Stored]]:
    """The header of the first part, which has the metadata, and the tensors of all the parts."""
    paths = part_paths(model)
    first = read_header(paths[0])
    if (count := first.fields.get("split.count", int, 1) or 1) != len(paths):
        raise first.fields.error("split.count", f"is {count}, so its name must end in -00001-of-{count:05}.gguf")
    tensors: dict[str, Stored] = {}
    for number, path in enumerate(paths):
        header = read_header(path)
        if (found := header.fields.get("split.no", int, 0)) != number:
            raise header.fields.error("split.no", f"is {found}, and the file's name implies {number}")
        file = MappedFile(path)
        end = header.data.start
        for entry in sorted(header.entries, key=lambda entry: entry.offset):
            tensor = _place(file, header, entry)
            if tensor.name in tensors:
                raise tensor.error("is there twice")
            if tensor.position < end:
                raise tensor.error("overlaps another")
            end = tensor.position + tensor.nbytes
            tensors[tensor.name] = tensor
    if (expected := first.fields.get("split.tensors.count", int, len(tensors))) != len(tensors):
        raise first.fields.error("split.tensors.count", f"is {expected}, and the parts hold {len(tensors)}")
    return first, tensors


def _place(file: MappedFile, header: Header, entry: Entry) -> Stored:
    if entry.type not in TYPES:
        found = OTHER_TYPES.get(entry.type, f"of ggml's type {entry.type}")
        supported = ", ".join(kind.name for kind in TYPES.values())
        raise CheckpointError(f"{header.path}: tensor {entry.name} is {found}; supported: {supported}")
    kind = TYPES[entry.type]
    tensor = Stored(file, entry.name, entry.shape, kind, header.data.start + entry.offset)
    if kind.decoder and (len(entry.shape) == 1 or entry.shape[-1] % kind.length):
        raise tensor.error(f"is {list(entry.shape)}, and {kind.name} needs rows of whole blocks of {kind.length}")
    if tensor.position + tensor.nbytes > header.data.stop:
        raise tensor.error("runs past the end of the file, which is cut short or damaged")
    return tensor
