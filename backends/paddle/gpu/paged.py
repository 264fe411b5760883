"""Decoding by `block_multihead_attention`, which reads the cache through block tables and so copies nothing."""

import math
from functools import partial

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor
from paddle.incubate.nn import functional as incubate

from ...batch import Batch, Ints
from ...model import AttentionShape
from ..arrays import upload
from ..attention import Cache, Plan
from .kernel import Kernel, is_fresh, is_single

NAME = "block_multihead_attention"
BLOCK_SIZE = 32  # the smallest that it takes, but for 1
LARGEST_CACHE = 2**31  # elements in a layer's keys, because its offsets are 32 bits wide
# The KiB of shared memory that a thread block may have. Every GPU since Ampere allows 99.
_SHARED_MEMORY = {(8, 0): 163, (9, 0): 227, (10, 0): 227}


def fits_paged(shape: AttentionShape) -> bool:
    """The operator always writes, so no other layer could share its cache."""
    return shape.is_plain and not shape.is_shared and shape.head_size in (32, 64, 96, 128)


def longest_context(capability: tuple[int, int]) -> int:
    """The kernel keeps a float for each token, and the block table, in shared memory."""
    return _SHARED_MEMORY.get(capability, 99) * 240


def can_page(batch: Batch, context: int) -> NDArray[np.bool_]:
    """The operator takes a sequence with nothing cached for padding, and passes over it."""
    return is_single(batch) & ~is_fresh(batch) & (batch.context_lengths <= context)


def kernel(context: int) -> Kernel:
    def plan(batch: Batch, shape: AttentionShape, block_size: int) -> Plan:
        longest = int(batch.context_lengths.max())
        tables = batch.block_tables[shape.group, :, : math.ceil(longest / block_size)]
        return partial(PagedRows(batch.positions, tables, longest).attend, shape)

    return Kernel(NAME, partial(can_page, context=context), plan)


def on_host(array: NDArray[np.integer]) -> Tensor:
    return paddle.to_tensor(np.ascontiguousarray(array), place=paddle.CPUPlace())


class PagedRows:
    """Sequences that each bring one token, in the operator's terms."""

    def __init__(self, cached: Ints, tables: Ints, context: int) -> None:
        """`cached` counts the tokens that each has in the cache. With the new one, none has more than `context`."""
        paddle.set_flags({"FLAGS_blha_use_fp32_qk_sum": True})  # a sum in float16 may overflow
        count = len(cached)
        self.cached = upload(cached[:, None])
        self.tables = upload(tables)
        zeros = paddle.zeros([count], "int32")
        starts = upload(np.arange(count + 1, dtype=np.int32)[:, None])
        self._arguments = {
            "seq_lens_encoder": zeros.reshape([count, 1]),
            "seq_lens_decoder": self.cached,
            "seq_lens_this_time": paddle.ones([count, 1], "int32"),
            "block_tables": self.tables,
            "cu_seqlens_q": starts,
            "cu_seqlens_k": starts,
            # Sequence i is read from row `i * max_seq_len - cum_offsets[i]`.
            "max_seq_len": 1,
            "cum_offsets": zeros,
            "padding_offsets": zeros,
            # Without these two it would wait for the device, in every layer.
            "max_enc_len_this_time": on_host(np.array([0], np.int32)),
            "max_dec_len_this_time": on_host(np.array([context - 1], np.int32)),
        }

    def attend(self, shape: AttentionShape, queries: Tensor, keys: Tensor, values: Tensor, cache: Cache) -> Tensor:
        """Writes the keys and values, too."""
        factor = shape.scale * math.sqrt(shape.head_size)  # the operator's own scale is fixed
        qkv = paddle.concat([queries if math.isclose(factor, 1) else queries * factor, keys, values], axis=1)
        blocks = (stored.reshape([-1, shape.kv_heads, BLOCK_SIZE, shape.head_size]) for stored in cache)
        return incubate.block_multihead_attention(qkv, *blocks, block_size=BLOCK_SIZE, **self._arguments)[0]
