"""What replaying steps as graphs takes on any framework: buckets, padding, and the check against the eager step.

A graph has fixed shapes and addresses. So a step is padded to the next of a few sizes, and copied into fixed buffers.
"""

import logging
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..batch import EMPTY_STATE, Batch, Ints
from ..errors import BackendError, one_line
from ..model import Tensor, Transformer
from .runner import Pass
from .synthetic import synthetic_batch

G = TypeVar("G")

logger = logging.getLogger(__name__)

NO_ENTRY = -1  # in place of a cache entry, for a token that is only padding
TRIAL_CONTEXT = 256  # the longest in a trial
TRIAL_STATE = 1  # the one recurrent state that a trial writes

_MOST_DECODE_ROWS = 512  # beyond this, launching costs little beside the arithmetic
_TOLERANCE = 0.02  # of a row's largest value. Both sides run the same kernels, so they should hardly differ at all


def decode_sizes(most: int) -> list[int]:
    """The batch sizes that get a graph, in rising order, where a step has at most `most` sequences."""
    return sizes_up_to(min(most, _MOST_DECODE_ROWS), (1, 2, 4, 8, *range(16, 256, 16), *range(256, most, 32)))


def sizes_up_to(most: int, sizes: Iterable[int]) -> list[int]:
    return [*(size for size in sizes if size < most), most]


def size_for(sizes: Sequence[int], count: int) -> int | None:
    """The smallest of the rising `sizes` that holds `count`, if any does."""
    return sizes[bisect_left(sizes, count)] if sizes and count <= sizes[-1] else None


def only_decodes(batch: Batch) -> bool:
    return bool((np.diff(batch.starts) == 1).all())


class PaddedRows(NamedTuple):
    """What a step has for each token. Token ids are not here, since some may be known only on the device."""

    positions: Ints  # [rows]; padding is at position 0
    adapters: Ints  # [rows]
    entries: Ints  # [cache groups, rows]


def pad_rows(batch: Batch, rows: int, block_size: int, no_entry: int = NO_ENTRY) -> PaddedRows:
    """The batch's tokens and then padding, whose keys and values go to the cache entry `no_entry`."""
    groups = len(batch.block_tables)
    count = len(batch.positions)
    padded = PaddedRows(np.zeros(rows, np.int32), np.zeros(rows, np.int32), np.full((groups, rows), no_entry, np.int32))
    padded.positions[:count] = batch.positions
    padded.adapters[:count] = batch.token_adapters
    for group in range(groups):
        padded.entries[group, :count] = batch.cache_entries(group, block_size)
    return padded


def pad_tables(batch: Batch, sequences: int, width: int) -> Ints:
    """The block tables as `[cache groups, sequences, width]`, filled out with block 0."""
    tables = batch.block_tables[:, :, :width]
    return np.pad(tables, ((0, 0), (0, sequences - tables.shape[1]), (0, width - tables.shape[2])))


def pad_states(batch: Batch, sequences: int, discard: int) -> tuple[Ints, Ints]:
    """The sources and targets. Padding starts from the empty state, and writes to the spare one, `discard`."""
    padding = (0, sequences - len(batch.state_sources))
    sources = np.pad(batch.state_sources, padding, constant_values=EMPTY_STATE)
    return sources, np.pad(batch.state_targets, padding, constant_values=discard)


def graph_trial(model: Transformer, counts: Sequence[int], blocks: int) -> Batch:
    """A batch whose sequences have `counts` tokens, none over `trial_context`, for a cache of that many blocks.

    Each sequence takes the next run of one text, which gives it a context. At its end the text starts again, in the
    next blocks. Only in a cache too small for that do two tokens write to one entry, and then they are the same token.
    """
    context = trial_context(model, blocks)
    width = -(-context // model.ops.block_size)
    chunks, tables = [], []
    first = first_block = 0
    for count in counts:
        if first + count > context:
            first = 0
            first_block = first_block + width if first_block + 2 * width <= blocks else 0
        chunks.append((first, count))
        tables.append(first_block + np.arange(width)[::-1])
        first += count
    positions = np.concatenate([np.arange(first, first + count) for first, count in chunks])
    text = np.random.default_rng(list(counts)).integers(model.architecture.vocab_size, size=context)
    return synthetic_batch(chunks, np.array(tables), len(model.windows), text[positions])


def trial_context(model: Transformer, blocks: int) -> int:
    return min(model.length, blocks * model.ops.block_size, TRIAL_CONTEXT)


def stateless(batch: Batch, discard: int = EMPTY_STATE) -> Batch:
    """Each sequence starts from the empty state, and its target is `discard`, as a row of padding's is."""
    sources = np.full_like(batch.slots, EMPTY_STATE)
    return replace(batch, state_sources=sources, state_targets=np.full_like(sources, discard))


def through_a_state(model: Transformer, run: Pass, discard: int = EMPTY_STATE) -> Pass:
    """Runs a recurrent model's trial twice: first to leave a state, and then with every sequence going on from that.

    So the result shows that states are written and read.
    """

    def twice(batch: Batch) -> Tensor:
        writing = stateless(batch, discard)
        writing.state_targets[0] = TRIAL_STATE
        run(writing)
        return run(replace(stateless(batch, discard), state_sources=np.full_like(batch.slots, TRIAL_STATE)))

    return twice if model.architecture.is_recurrent else run


def replay_mismatch(
    trials: Iterable[Batch], replay: Pass, eager: Pass, download: Callable[[Tensor], NDArray[Any]]
) -> str | None:
    """How the first bad replay differs from the eager step, if one does. `download` gives a float32 array.

    Every trial is run whatever the others gave, so that the ranks of a split model stay in step.
    """
    problems = []
    for batch in trials:
        # A warm-up, or memory used before, may hold just what the replay should write. Other tokens overwrite that.
        eager(replace(batch, tokens=np.abs(batch.tokens - 1)))
        replayed = download(replay(batch))
        expected = download(eager(batch))
        error = (np.abs(replayed - expected).max(axis=1) / (np.abs(expected).max(axis=1) + 1e-6)).max()
        if not error <= _TOLERANCE:
            problems.append(f"a replay of {len(batch.positions)} tokens is off by {error:.1%}")
    return next(iter(problems), None)


def checked_graphs(
    name: str,
    capture: Callable[[], G],
    mismatch: Callable[[G], str | None],
    on_all_ranks: Callable[[bool], bool] = bool,
) -> G | None:
    """What `capture` makes, unless it raises or `mismatch` finds fault with it. Then a warning, and None.

    `on_all_ranks` tells whether something holds on every rank of a split model.
    """
    graphs = None
    try:
        graphs = capture()
        problem = mismatch(graphs)
    except BackendError:
        raise
    except Exception as error:  # whatever an op does that a capture forbids
        problem = f"capture raised {type(error).__name__}: {one_line(error)}"
    if on_all_ranks(problem is None):
        return graphs
    logger.warning("%s failed their check, so those steps run without them: %s", name, problem or "on another rank")
    return None
