"""min-p, top-k and top-p. Each only raises a row's floor: the lowest logit that may still be drawn."""

import numpy as np

from .arrays import MASKED, Array
from .draws import Draws


def lowest_kept(logits: Array, draws: Draws) -> Array:
    """Each row's floor under all three rules, as `[rows, 1]`."""
    floor = open_floor(draws)
    for rule in (min_p, top_k, top_p):
        floor = rule(logits, draws, floor)
    return floor


def open_floor(draws: Draws) -> Array:
    """A floor that keeps every token."""
    return draws.per_row(np.full(len(draws.slots), MASKED, np.float32))


def min_p(logits: Array, draws: Draws, floor: Array) -> Array:
    """Keep the tokens whose probability is at least `min_p` of the best one's."""
    if not draws.host.min_p[draws.slots].any():
        return floor
    arrays = draws.arrays
    share = draws.column(draws.device.min_p)
    cut = arrays.row_max(logits) + arrays.log(arrays.where(share > 0, share, 1.0))
    return _raised(draws, floor, cut, share > 0)


def top_k(logits: Array, draws: Draws, floor: Array) -> Array:
    """Keep the `top_k` best tokens, and any that tie with the last of them."""
    asked = draws.host.top_k[draws.slots].astype(np.int64)
    counts = np.where(asked < logits.shape[1], asked, 0)
    if not counts.any():
        return floor
    return _raised(draws, floor, draws.arrays.kth_largest(logits, counts), draws.per_row(counts > 0))


def top_p(logits: Array, draws: Draws, floor: Array) -> Array:
    """Keep the fewest best tokens that hold `top_p` of the probability above `floor`."""
    if (draws.host.top_p[draws.slots] == 1).all():
        return floor
    share = draws.column(draws.device.top_p)
    return _raised(draws, floor, draws.arrays.nucleus_floor(logits, share, floor), share < 1)


def _raised(draws: Draws, floor: Array, cut: Array, applies: Array) -> Array:
    return draws.arrays.where(applies & (cut > floor), cut, floor)
