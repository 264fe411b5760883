"""A matrix that may be plain, quantized or partly each, and what the loader does to any of them."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .form import Quantized

Weight = NDArray[Any]  # bfloat16, float16 or float32, on the host


@dataclass(frozen=True, eq=False)
class Joined:
    """Rows in several parts, one after another, as when v has more bits than q and k."""

    parts: tuple[Weight | Quantized, ...]

    @property
    def shape(self) -> tuple[int, int]:
        return sum(part.shape[0] for part in self.parts), self.parts[0].shape[1]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)


Matrix = Weight | Quantized | Joined


def parts(matrix: Matrix) -> tuple[Weight | Quantized, ...]:
    return matrix.parts if isinstance(matrix, Joined) else (matrix,)


def parts_with_biases(matrix: Matrix, bias: Weight | None) -> list[tuple[Weight | Quantized, Weight | None]]:
    edges = list(accumulate(part.shape[0] for part in parts(matrix)))
    biases = [None] * len(edges) if bias is None else np.split(bias, edges[:-1])
    return list(zip(parts(matrix), biases, strict=True))


def dense(matrix: Matrix) -> Weight:
    """A plain matrix as it is, and any other in float32."""
    if isinstance(matrix, Joined):
        return np.concatenate([dense(part).astype(np.float32, copy=False) for part in matrix.parts])
    return matrix.dense() if isinstance(matrix, Quantized) else matrix


def join(matrices: Sequence[Matrix]) -> Matrix:
    """Their rows, one after another. Nothing is widened: neighbours of one layout merge, and the rest stay apart."""
    return chain([_concatenate(alike) for alike in alike_parts(chain(matrices))])


def chain(matrices: Sequence[Matrix]) -> Matrix:
    """As `join`, but nothing is merged, and so nothing is copied."""
    pieces = tuple(part for matrix in matrices for part in parts(matrix))
    return pieces[0] if len(pieces) == 1 else Joined(pieces)


def alike_parts(matrix: Matrix) -> list[list[Any]]:
    """Its parts, in runs of neighbours that are all plain or all of one layout."""
    return [list(alike) for _, alike in groupby(parts(matrix), _layout)]


def take_rows(matrix: Matrix, index: slice | NDArray[np.integer[Any]]) -> Matrix:
    if not isinstance(matrix, Joined):
        return matrix.rows(index) if isinstance(matrix, Quantized) else matrix[index]
    if isinstance(index, slice) and index == slice(None):
        return matrix
    rows = np.arange(matrix.shape[0])[index]
    edges = [0, *accumulate(part.shape[0] for part in matrix.parts)]
    owners = np.searchsorted(edges, rows, side="right") - 1
    changes = np.flatnonzero(np.diff(owners)) + 1
    runs = zip(owners[[0, *changes]], np.split(rows, changes), strict=True)
    return join([take_rows(matrix.parts[owner], run - edges[owner]) for owner, run in runs])


def cut(matrix: Weight | Quantized, part: tuple[slice, ...]) -> Weight | Quantized:
    """As `matrix[part]`. Raises `SplitGroupError` for columns that a quantized matrix cannot be cut at."""
    if not isinstance(matrix, Quantized):
        return matrix[part]
    rows, columns = (*part, slice(None), slice(None))[:2]
    start, stop, _ = columns.indices(matrix.inputs)
    return matrix.rows(rows).columns(start, stop)


def _layout(part: Weight | Quantized) -> Hashable:
    return part.layout if isinstance(part, Quantized) else None


def _concatenate(alike: list[Any]) -> Weight | Quantized:
    if len(alike) == 1:
        only: Weight | Quantized = alike[0]
        return only
    if isinstance(alike[0], Quantized):
        return Quantized.concatenate(alike)
    is_mixed = len({weight.dtype for weight in alike}) > 1
    return np.concatenate([weight.astype(np.float32) for weight in alike] if is_mixed else alike)
