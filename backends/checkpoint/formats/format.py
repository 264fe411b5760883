"""What the readers of formats share. Each goes by a module's own tensors, since formats mix within a checkpoint."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ...errors import CheckpointError
from ..fields import Fields
from ..quantized.form import Quantized, Runs
from ..quantized.matrix import Weight
from ..safetensors import FLOATS, Safetensors

Block = tuple[int, int]  # the outputs and inputs that share a scale
Readers = dict[str, Callable[[], Weight | Quantized]]  # by the name of the tensor that each gives, within its module

_SCALES = (*FLOATS, "F8_E4M3", "F8_E8M0", "U8")


@dataclass(frozen=True)
class Module:
    """The stored tensors of one module, by the last part of their names."""

    files: Safetensors
    name: str

    def __contains__(self, tensor: str) -> bool:
        return f"{self.name}.{tensor}" in self.files

    def holds_codes(self) -> bool:
        """Whether it has a `weight` that is not plain."""
        return "weight" in self and self.files.dtype(f"{self.name}.weight") not in FLOATS

    def array(self, tensor: str, dtypes: Collection[str], *shape: int | None) -> NDArray[Any]:
        """Checked against `shape` if one is given, in which None is any size."""
        array = self.files.array(f"{self.name}.{tensor}", dtypes)
        fits = array.ndim == len(shape) and all(
            want in (None, size) for want, size in zip(shape, array.shape, strict=True)
        )
        if not array.size or (shape and not fits):
            expected = ", ".join("any" if size is None else str(size) for size in shape or (None,))
            raise self.error(tensor, f"is {list(array.shape)}; expected [{expected}]")
        return array

    def scales(self, tensor: str, shape: tuple[int, int], blocks: Iterable[Block] = ()) -> Runs:
        """For a matrix of `shape`: one scale in all, one for each row, or one for each block of a size in `blocks`."""
        values = self.array(tensor, _SCALES)
        if values.dtype == np.uint8:
            values = values.view(ml_dtypes.float8_e8m0fnu)
        return self.spread(tensor, values, shape, blocks)

    def two_levels(self, fine: str, coarse: str, shape: tuple[int, int], blocks: Iterable[Block]) -> tuple[Runs, Runs]:
        """NVFP4's scales. Its fine ones are E4M3, so bare bytes must not be taken for powers of two."""
        self.files.require(f"{self.name}.{fine}", ("F8_E4M3", *FLOATS))
        return self.scales(fine, shape, blocks), self.scales(coarse, shape)

    def spread(self, tensor: str, values: NDArray[Any], shape: tuple[int, int], blocks: Iterable[Block]) -> Runs:
        """Gives each row its own copy of a tensor's `values`, so that rows can be cut and joined freely."""
        outputs, inputs = shape
        squeezed = [size for size in values.shape if size > 1]
        for rows, length in (shape, (1, inputs), *sorted(blocks, key=lambda block: inputs % block[1])):
            grid = (math.ceil(outputs / rows), math.ceil(inputs / length))
            if values.shape == grid or (values.ndim != 2 and squeezed == [size for size in grid if size > 1]):
                return Runs(values.reshape(grid)[np.arange(outputs) // rows], min(length, inputs))
        raise self.error(tensor, f"is {list(values.shape)}, which fits no group size of the config for {list(shape)}")

    def error(self, tensor: str, problem: str) -> CheckpointError:
        return self.files.error(f"{self.name}.{tensor}", problem)


class Format(ABC):
    """It is made from the config alone, and raises `CheckpointError` there for what it cannot honour."""

    stored: tuple[str, ...]  # the tensors that it accounts for, in a module that it reads

    @abstractmethod
    def readers(self, module: Module) -> Readers:
        """Empty for a module that is not quantized."""


def choice(config: Fields, name: str, supported: Collection[Any], default: Any = None) -> Any:
    """A field that must have one of these values."""
    value = config.get(name, Any) if default is None else config.get(name, Any, default)
    if not any(value == each for each in supported):
        raise config.error(name, f"is {value!r}; supported: {', '.join(map(str, supported))}")
    return value


def block_size(config: Fields, name: str) -> Block:
    block: Block = config.get(name, Block)
    if min(block) < 1:
        raise config.error(name, f"must be positive, and is {list(block)}")
    return block


def transposed(words: NDArray[Any]) -> NDArray[Any]:
    """A contiguous copy of `words.T`. It takes a few rows at a time, or each word would miss the processor's cache."""
    result = np.empty(words.shape[::-1], words.dtype)
    for first in range(0, len(words), 16):
        result[:, first : first + 16] = words[first : first + 16].T
    return result


def in_group_order(matrix: Quantized, module: Module, tensor: str, groups: NDArray[Any]) -> Quantized:
    """Sorts the columns by `groups`, the values of a `tensor` that gives each input's group."""
    order = np.argsort(groups, kind="stable").astype(np.int32)
    if not np.array_equal(groups[order], np.arange(matrix.inputs) // matrix.group_size):
        raise module.error(tensor, f"does not put the inputs in groups of {matrix.group_size}")
    if np.array_equal(groups[order], groups):
        return matrix
    ordered = Quantized.from_codes(matrix.unpacked().take(order, axis=1), matrix.table, matrix.scales)
    return replace(matrix, codes=ordered.codes, input_order=order)
