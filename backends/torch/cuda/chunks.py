"""How the recurrent kernels divide a step."""

from typing import Any, NamedTuple

import numpy as np

from ...batch import EMPTY_STATE, Batch, Ints
from ...runtime.graphs import pad_states

CHUNK = 32  # tokens. With more, a scan's float32 tiles would outgrow the shared memory of most cards
COLUMNS = 5

Sizes = tuple[
    int, int, int
]  # rows for sequences of one token, for the first chunks of the others, and for later chunks


class ChunkTable(NamedTuple):
    """Int32 rows, one for each chunk: its sequence's first token, tokens, source and target, and its own offset.

    A row of zeros is skipped, and a target of `EMPTY_STATE` is not written.
    """

    singles: Any  # the sequences of one token
    firsts: Any  # the first chunk of each of the others
    chunks: Any  # all of their chunks

    @classmethod
    def parted(cls, rows: Any, sizes: Sizes) -> "ChunkTable":
        singles, firsts, _ = sizes
        return cls(rows[:singles], rows[singles : singles + firsts], rows[singles : sum(sizes)])


def cut_chunks(batch: Batch, padding: list[int]) -> list[Ints]:
    """The three kinds of row that `Sizes` counts. `padding` has the lengths of further sequences, with no state."""
    counts = np.array([*np.diff(batch.starts), *padding])
    states = pad_states(batch, len(counts), EMPTY_STATE)
    sequences = np.stack([counts.cumsum() - counts, counts, *states], axis=1)
    chunks = -(-counts // CHUNK)
    offsets = (np.arange(chunks.sum()) - (chunks.cumsum() - chunks).repeat(chunks)) * CHUNK
    rows = np.column_stack([sequences.repeat(chunks, axis=0), offsets]).astype(np.int32)
    return [rows[rows[:, 1] == 1], rows[(rows[:, 1] > 1) & (offsets == 0)], rows[offsets > 0]]
