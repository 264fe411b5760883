"""min-p, top-k and top-p. Each only raises a row's floor: the lowest logit that may still be drawn."""

import numpy as np

from .arrays import MASKED, Array
from .draws import Draws


def lowest_kept(logits: Array, draws: Draws) -> Array:
    floor = open_floor(draws)
    for rule in (min_p, top_k, top_p):
        floor = rule(logits, draws, floor)
    return floor


def open_floor(draws: Draws) -> Array:
    return draws.per_row(np.full(len(draws.slots), MASKED, np.float32))


def min_p(logits: Array, draws: Draws, floor: Array) -> Array:
    if not draws.host.min_p[draws.slots].any():
        return floor
    arrays, share = draws.arrays, draws.column(draws.device.min_p)
    cut = arrays.row_max(logits) + arrays.log(arrays.where(share > 0, share, 1.0))
    return _raised(draws, floor, cut, share > 0)


def top_k(logits: Array, draws: Draws, floor: Array) -> Array:
    """Tokens tied with the k-th stay in."""
    asked = draws.host.top_k[draws.slots].astype(np.int64)
    counts = np.where(asked < logits.shape[1], asked, 0)
    if not counts.any():
        return floor
    return _raised(draws, floor, draws.arrays.kth_largest(logits, counts), draws.per_row(counts > 0))


def top_p(logits: Array, draws: Draws, floor: Array) -> Array:
    if (draws.host.top_p[draws.slots] == 1).all():
        return floor
    share = draws.column(draws.device.top_p)
    return _raised(draws, floor, draws.arrays.nucleus_floor(logits, share, floor), share < 1)


def _raised(draws: Draws, floor: Array, cut: Array, applies: Array) -> Array:
    return draws.arrays.where(applies & (cut > floor), cut, floor)
