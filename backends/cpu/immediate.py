"""Kernel calls that run as they are made. A vision tower's are few and long, and their shapes vary with the picture."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..model import AttentionShape, Function
from .attention import KernelAttention
from .cache import CacheMemory
from .library import Library
from .panels import Format
from .program import Matrix, Program, run_of


class Immediate(Program):
    def record(self, kernel: str, *arguments: Any) -> None:
        self._library.run(self._library.encode(kernel, *arguments))


def full_attention(
    shape: AttentionShape,
    keys: Sequence[Matrix],
    values: Sequence[Matrix],
    library: Library,
    partials: NDArray[np.uint8],
    program: Program,
) -> Function:
    """`Ops.full_attention`, over a paged cache of its own."""
    attention = KernelAttention(shape, library, CacheMemory(), Format.FLOAT32, partials, lambda: program)
    table = np.arange(-(-sum(piece.rows.item() for piece in keys) // library.block_size))
    attention.allocate(len(table))
    length = 0
    for some_keys, some_values in zip(keys, values, strict=True):
        attention.store(some_keys, some_values, run_of(length, some_keys.rows.item(), table))
        length += some_keys.rows.item()

    def attend(queries: Matrix) -> Matrix:
        count = queries.rows.item()  # they pose as the last tokens, since a query sees as far as its step's end
        return attention(queries, None, None, run_of(length - count, count, table))

    return attend
