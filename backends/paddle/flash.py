"""Attention by `flash_attn_unpadded`, for the kinds of sequence on which it has passed its check."""

import enum
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import paddle
from paddle import Tensor

from ..batch import Batch
from ..model import AttentionShape
from ..runtime.padding import WORKING_ELEMENTS, Index
from .arrays import upload
from .attention import PaddedAttention, PagedAttention, Plan, joined
from .device import Device


class Phase(enum.Enum):
    """What a sequence brings to a step. Each kind asks something else of the operator, so each has its own check."""

    DECODE = "decoding"  # one query, which sees every key and so needs no mask
    START = "the start of a prompt"  # as many queries as keys
    # Fewer queries than keys. The causal mask must end at the last key, and Paddle's kernel is known to begin it at
    # the first, so expect this kind to fail until that changes.
    CONTINUATION = "a prompt after cached context"

    def sequences(self, batch: Batch) -> Index:
        single, fresh = np.diff(batch.starts) == 1, batch.positions[batch.starts[:-1]] == 0
        kinds = {Phase.DECODE: single, Phase.START: ~single & fresh, Phase.CONTINUATION: ~single & ~fresh}
        return np.flatnonzero(kinds[self])


def fits_flash(shape: AttentionShape) -> bool:
    return shape.window is None and shape.head_size % 8 == 0 and shape.head_size <= 256


class FlashAttention(PagedAttention):
    def __init__(
        self, shape: AttentionShape, block_size: int, device: Device, precision: str, phases: Collection[Phase]
    ) -> None:
        """Sequences of a kind that is not in `phases` get the portable attention."""
        super().__init__(shape, block_size, device, precision)
        self._phases = phases

    def plan(self, batch: Batch) -> Plan:
        parts = list(self._parts(batch))
        if len(parts) == 1:
            return parts[0][1]
        order = upload(np.argsort(np.concatenate([rows for rows, _ in parts])))
        return partial(_attend_in_parts, [(upload(rows), plan) for rows, plan in parts], order)

    def _parts(self, batch: Batch) -> Iterator[tuple[Index, Plan]]:
        shape, left = self.shape, np.arange(len(batch.slots))
        for phase in self._phases:
            sequences = phase.sequences(batch)
            left = np.setdiff1d(left, sequences)
            # The operator takes no block table, so contexts are copied out, and no more at once than this bound.
            runs = np.cumsum(batch.context_lengths[sequences], dtype=np.int64)
            runs = runs * 2 * shape.kv_heads * shape.head_size // WORKING_ELEMENTS
            for run in np.unique(runs):
                rows, part = _subset(batch, sequences[runs == run])
                yield rows, _FlashCall(part, shape, self.block_size, causal=shape.causal and phase is not Phase.DECODE)
        if len(left):
            rows, part = _subset(batch, left)
            yield rows, PaddedAttention(part, shape, self.block_size)


class _FlashCall:
    def __init__(self, batch: Batch, shape: AttentionShape, block_size: int, *, causal: bool) -> None:
        lengths = batch.context_lengths
        key_starts = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
        owners = np.repeat(np.arange(len(lengths)), lengths)
        blocks, offsets = np.divmod(np.arange(len(owners)) - key_starts[owners], block_size)
        self._entries = upload(batch.block_tables[shape.group, owners, blocks].astype(np.int64) * block_size + offsets)
        self._arguments = {
            "cu_seqlens_q": upload(batch.starts),
            "cu_seqlens_k": upload(key_starts),
            "max_seqlen_q": int(np.diff(batch.starts).max()),
            "max_seqlen_k": int(lengths.max()),
            "scale": shape.scale,
            "causal": causal,
            "training": False,
        }

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        from paddle.nn.functional.flash_attention import flash_attn_unpadded  # if it has moved, the check fails

        context = (paddle.gather(cache, self._entries) for cache in (keys, values))
        output, _ = flash_attn_unpadded(queries.contiguous(), *context, **self._arguments)
        return output


def _attend_in_parts(
    parts: list[tuple[Tensor, Plan]], order: Tensor, queries: Tensor, keys: Tensor, values: Tensor
) -> Tensor:
    return paddle.gather(joined([plan(paddle.gather(queries, rows), keys, values) for rows, plan in parts]), order)


def _subset(batch: Batch, sequences: Index) -> tuple[Index, Batch]:
    """The rows of some sequences, given in rising order, and enough of a batch to plan their attention."""
    rows = np.flatnonzero(np.isin(batch.token_sequences, sequences))
    return rows, replace(
        batch,
        slots=batch.slots[sequences],
        starts=np.concatenate([[0], np.cumsum(np.diff(batch.starts)[sequences])]).astype(np.int32),
        tokens=batch.tokens[rows],
        positions=batch.positions[rows],
        block_tables=batch.block_tables[:, sequences],
    )
