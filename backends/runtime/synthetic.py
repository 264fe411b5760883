"""Batches that no request asked for, with which a backend checks and measures itself at load."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from ..batch import EMPTY_STATE, Batch
from ..model import AttentionShape

Chunks = Sequence[tuple[int, int]]  # for each sequence, its first position in the step and its number of tokens

TRIAL_SEQUENCES = 3
_TRIAL_WINDOW = 19


def synthetic_batch(chunks: Chunks, tables: ArrayLike, groups: int, tokens: ArrayLike | None = None) -> Batch:
    """A batch in which nothing is drawn. Every cache group has the same `tables`, a row for each sequence.

    Sequence i has state i + 1.
    """
    positions = np.concatenate([np.arange(first, first + count, dtype=np.int32) for first, count in chunks])
    nothing = np.zeros(0, np.int32)
    states = np.arange(1, len(chunks) + 1, dtype=np.int32)
    return Batch(
        slots=np.arange(len(chunks), dtype=np.int32),
        starts=np.cumsum([0, *(count for _, count in chunks)], dtype=np.int32),
        tokens=np.zeros_like(positions) if tokens is None else np.array(tokens, np.int32),
        positions=positions,
        block_tables=np.tile(np.asarray(tables, np.int32), (groups, 1, 1)),
        draw_at=nothing,
        score_at=nothing,
        changed_slots=nothing,
        state_sources=np.where([first for first, _ in chunks], states, np.int32(EMPTY_STATE)),
        state_targets=states,
    )


def trial_batch(chunks: Chunks, block_size: int, groups: int = 1) -> Batch:
    """Up to `TRIAL_SEQUENCES` sequences, whose blocks interleave and stay the same from one batch to the next."""
    ends = np.array([first + count for first, count in chunks])[:, None]
    columns = np.arange((ends.max() - 1) // block_size + 1)
    tables = (columns + 1) * TRIAL_SEQUENCES - np.arange(len(chunks))[:, None]
    return synthetic_batch(chunks, np.where(columns * block_size < ends, tables, 0), groups)


def trial_shape(shape: AttentionShape) -> AttentionShape:
    """The same options, at values that a short trial feels, and that are the same for every layer."""
    return replace(
        shape,
        group=0,
        window=shape.window and _TRIAL_WINDOW,
        sink_tokens=min(shape.sink_tokens, 3),
        soft_cap=shape.soft_cap and 2.0,
        sink_logits=tuple(4 - head % 41 / 8 for head in range(len(shape.sink_logits))),  # exact in any dtype
    )
