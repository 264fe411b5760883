"""Computes the masks of different grammars at once, on llguidance's own threads.

Sequences of one grammar share a lexer and could not run side by side, so a batch holds one mask of each grammar.
"""

import os
from contextlib import ExitStack
from functools import cache
from itertools import zip_longest
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .following import ALLOWANCE, Follower, Mask, SharedGrammar, read_mask

if TYPE_CHECKING:
    from llguidance import LLExecutor

_SMALLEST_BATCH = 4  # fewer masks do not repay waking the threads
_MAX_THREADS = 8


class Wanted(NamedTuple):
    """The mask that a row of logits needs."""

    row: int
    follower: Follower
    length: int


def compute_in_batches(wanted: list[Wanted]) -> dict[int, Mask]:
    """Those masks that can be computed in batches, by row."""
    by_grammar: dict[SharedGrammar, list[Wanted]] = {}
    for each in wanted:
        by_grammar.setdefault(each.follower.grammar, []).append(each)
    masks: dict[int, Mask] = {}
    for candidates in zip_longest(*by_grammar.values()):
        batch = [each for each in candidates if each is not None and each.follower.can_join_a_batch]
        if len(batch) < _SMALLEST_BATCH:
            break
        masks.update(zip((each.row for each in batch), _compute(batch), strict=True))
    return masks


def _compute(batch: list[Wanted]) -> list[Mask]:
    """A batch can be timed only as a whole. If it is slow, its grammars are timed alone, to find the costly one."""
    from llguidance.numpy import fill_next_token_bitmask_par

    grammars = [each.follower.grammar for each in batch]
    words = np.empty((len(batch), grammars[0].mask_bytes // 4), np.int32)
    executor = _executor()
    with ExitStack() as locks:
        for grammar in grammars:
            locks.enter_context(grammar.lock)
        started = monotonic()
        matchers = [each.follower.matcher_at(each.length) for each in batch]
        fill_next_token_bitmask_par(executor, [(matcher, index) for index, matcher in enumerate(matchers)], words)
        masks = [read_mask(matcher, row.tobytes()) for matcher, row in zip(matchers, words, strict=True)]
        if monotonic() - started > ALLOWANCE * len(batch):
            for grammar in grammars:
                grammar.time_alone()
    return masks


@cache
def _executor() -> "LLExecutor":
    from llguidance import LLExecutor

    return LLExecutor(min(os.cpu_count() or 1, _MAX_THREADS))
