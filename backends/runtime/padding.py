"""Plans attention as a few dense, padded problems, for a framework that has no paged operator."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..batch import Batch
from ..model.operands import AttentionShape
from .context_share import WHOLE, ContextShare

Index = NDArray[np.int64]

_QUERIES_PER_PIECE = 256
WORKING_ELEMENTS = 2**26  # gathered keys, values and scores of one group; only a single piece can exceed it


class PaddedGroup(NamedTuple):
    """Pieces of about one size. Padding repeats a piece's own last query or key, so it never reads a stale entry.

    Only under context parallelism can a piece have no key. It then has one that is not real, at any entry.
    """

    query_rows: Index  # [pieces, queries], into the batch's tokens
    query_positions: Index  # [pieces, queries]
    entries: Index  # [pieces, keys], as `block * block_size + offset`
    key_positions: Index  # [pieces, keys]
    real_keys: NDArray[np.bool_]  # [pieces, keys]


class PaddedPlan(NamedTuple):
    groups: list[PaddedGroup]
    order: Index  # for each token, its row once the groups' outputs are flattened and concatenated


def plan_padded(batch: Batch, shape: AttentionShape, block_size: int, share: ContextShare = WHOLE) -> PaddedPlan:
    """Cuts each sequence's tokens into pieces, and groups pieces of like size, which keeps padding under a half.

    The keys are those of `share`, which has `block_size` of each block's tokens.
    """
    sequences = batch.token_sequences
    first_rows = np.flatnonzero((np.arange(len(sequences)) - batch.starts[sequences]) % _QUERIES_PER_PIECE == 0)
    queries = np.diff(first_rows, append=len(sequences))
    owners = sequences[first_rows]
    first_positions = batch.positions[first_rows].astype(np.int64)
    ends = batch.last_seen_in(shape.group)[first_rows + queries - 1].astype(np.int64) + 1
    if not shape.causal:
        lengths = batch.context_lengths[owners].astype(np.int64)
        ends = np.minimum(ends + shape.window - 1, lengths) if shape.window else lengths
    sinks = share.count_before(np.int64(shape.sink_tokens))
    skipped = np.zeros_like(ends)  # the keys between the sink tokens and the window
    if shape.window:
        skipped = np.maximum(share.count_before(first_positions - shape.window + 1) - sinks, 0)
    keys = share.count_before(ends) - skipped
    skipped[keys == 0] = 0

    groups: list[PaddedGroup] = []
    order = np.zeros(len(sequences), np.int64)
    done = 0
    # Pieces are of one class if their queries round up to the same power of two, and so do their keys.
    classes = np.ceil(np.log2(queries)) * 64 + np.ceil(np.log2(np.maximum(keys, 128)))
    for members in (np.flatnonzero(classes == size) for size in np.unique(classes)):
        cost = keys[members].max() * (queries[members].max() * shape.heads + 2 * shape.kv_heads * shape.head_size)
        at_once = max(WORKING_ELEMENTS // max(int(cost), 1), 1)
        for pieces in np.split(members, range(at_once, len(members), at_once)):
            rows = first_rows[pieces, None] + _padded_range(queries[pieces])
            indices = _padded_range(np.maximum(keys[pieces], 1))
            real_keys = np.arange(indices.shape[1]) < keys[pieces, None]
            indices += np.where(indices >= sinks, skipped[pieces, None], 0)
            blocks = batch.block_tables[shape.group][owners[pieces, None], indices // block_size].astype(np.int64)
            entries = blocks * block_size + indices % block_size
            positions = share.position(indices)
            groups.append(PaddedGroup(rows, batch.positions[rows].astype(np.int64), entries, positions, real_keys))
            order[rows.ravel()] = np.arange(done, done + rows.size)
            done += rows.size
    return PaddedPlan(groups, order)


def _padded_range(counts: Index) -> Index:
    return np.asarray(np.minimum(np.arange(counts.max()), counts[:, None] - 1), np.int64)
