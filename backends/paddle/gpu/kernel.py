from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...batch import Batch
from ...model import AttentionShape
from ..attention import Plan


class Kernel(NamedTuple):
    """An attention operator, and the sequences that it can serve."""

    name: str
    takes: Callable[[Batch], NDArray[np.bool_]]  # for each sequence
    plan: Callable[[Batch, AttentionShape, int], Plan]  # of such sequences alone, and the block size


def is_single(batch: Batch) -> NDArray[np.bool_]:
    """Which sequences bring one token."""
    return np.asarray(np.diff(batch.starts) == 1)


def is_fresh(batch: Batch) -> NDArray[np.bool_]:
    """Which sequences have nothing cached."""
    return np.asarray(batch.positions[batch.starts[:-1]] == 0)
