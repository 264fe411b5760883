"""Lays a plan out as the flat arrays that a backend takes."""

from array import array
from collections.abc import Collection

import numpy as np

from ...backends import PENDING, Batch, Limits
from ...backends.batch import Ints
from .cache import Cache
from .scheduler import Plan
from .sequence import Sequence

_PENDING = array("i", [PENDING])


def build_batch(plan: Plan, changed_slots: Collection[int], cache: Cache, limits: Limits) -> Batch:
    """The planned tokens of all sequences end to end, with the indices at which to draw and to score."""
    tokens = array("i")
    positions = array("i")
    starts = [0]
    draw_at: list[int] = []
    score_at: list[int] = []
    for sequence, count in plan.items():
        start = sequence.computed + sequence.in_flight
        end = start + count
        if sequence.job.params.prompt_logprobs and (unscored := sequence.unscored):
            offset = len(tokens) - start  # from a position in the sequence to an index in the batch
            score_at += range(max(start, unscored.start) + offset, min(end, unscored.stop) + offset)
        tokens += sequence.tokens(start, end) if end <= sequence.length else _PENDING
        positions.extend(range(start, end))
        starts.append(len(tokens))
        if count and end >= sequence.length:
            draw_at.append(len(tokens) - 1)
    assigned = [sequence for sequence in plan if sequence.slot in changed_slots] if changed_slots else []
    states = [cache.states.launch(sequence, count) for sequence, count in plan.items()] if cache.states else []
    return Batch(
        slots=_ints([sequence.slot for sequence in plan]),
        starts=_ints(starts),
        tokens=_ints(tokens),
        positions=_ints(positions),
        block_tables=_block_tables(plan),
        draw_at=_ints(draw_at),
        score_at=_ints(score_at),
        changed_slots=_ints([sequence.slot for sequence in assigned]),
        adapters=_ints([sequence.job.adapter.number for sequence in plan]),
        lookahead=_ints([_lookahead(sequence, limits) for sequence in plan] if limits.lookahead else []),
        block_copies=np.array(cache.take_copies(), np.int32).reshape(-1, 3),
        state_sources=_ints([source + 1 for source, _ in states]),  # so that `NO_BLOCK` becomes `EMPTY_STATE`
        state_targets=_ints([target + 1 for _, target in states]),
        second_starts=_ints([sequence.job.second_start for sequence in plan] if limits.whole_prompts else []),
        images={sequence.slot: sequence.job.images for sequence in plan if sequence.job.images},
        grammars={sequence.slot: sequence.job.grammar for sequence in assigned if sequence.job.grammar},
        token_rules={sequence.slot: sequence.job.token_rules for sequence in assigned if sequence.job.token_rules},
        cache_salts={sequence.slot: sequence.job.cache_salt for sequence in assigned if sequence.job.cache_salt},
    )


def _lookahead(sequence: Sequence, limits: Limits) -> int:
    """How many draft tokens a sequence may take, and has room for in its blocks."""
    return max(min(sequence.draft_room(limits), len(sequence.tables[0]) * limits.block_size - sequence.length), 0)


def _block_tables(plan: Plan) -> Ints:
    """The tables as one array of [groups, sequences, blocks], padded with block 0."""
    groups = len(next(iter(plan)).tables)
    width = max(len(sequence.tables[0]) for sequence in plan) if groups else 0
    # Joining bytes takes a third of the time that a NumPy assignment for each row does.
    rows = [sequence.tables[group].tobytes().ljust(4 * width, b"\0") for group in range(groups) for sequence in plan]
    tables = np.frombuffer(b"".join(rows), np.int32).reshape(groups, len(plan), width)
    return np.maximum(tables, 0)  # a kernel may read an entry that it then masks


def _ints(values: Collection[int]) -> Ints:
    return np.array(values, np.int32)
