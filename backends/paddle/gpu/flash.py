"""FlashAttention 2 and 3. Neither takes a block table in Paddle."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from ...batch import Batch
from ...model import AttentionShape
from ...runtime.padding import WORKING_ELEMENTS
from ..arrays import upload
from ..attention import Cache, GatheredAttention, joined
from .kernel import Kernel, is_fresh, is_single


def fits_flash(shape: AttentionShape) -> bool:
    if shape.extras or (shape.window and shape.sink_tokens):
        return False
    return shape.head_size % 8 == 0 and shape.head_size <= 256


def version_2(shape: AttentionShape) -> list[Kernel]:
    """Each kind of sequence asks something else of the operator, so each has its own check."""
    masked = partial(_Flash, partial(_call_2, causal=shape.causal))
    kernels = []
    if shape.window is None:
        kernels.append(Kernel("flash_attn_unpadded, for the start of a prompt,", is_fresh, masked))
    if shape.causal:  # one query sees every key that is gathered, and so needs no mask
        unmasked = partial(_Flash, partial(_call_2, causal=False))
        kernels.append(Kernel("flash_attn_unpadded, for decoding,", is_single, unmasked))
    if shape.is_plain:  # the mask must end at the last key, and Paddle's is known to begin at the first
        name = "flash_attn_unpadded, for a prompt after cached context,"
        kernels.append(Kernel(name, lambda batch: ~is_single(batch) & ~is_fresh(batch), masked))
    return kernels


def _call_2(shape: AttentionShape, *tensors: Tensor, **arguments: Any) -> Any:
    from paddle.nn.functional.flash_attention import flash_attn_unpadded  # if it has moved, the check fails

    return flash_attn_unpadded(*tensors, scale=shape.scale, training=False, **arguments)


def _call_3(shape: AttentionShape, *tensors: Tensor, **arguments: Any) -> Any:
    from paddle.nn.functional.flash_attention import flash_attention_v3_varlen

    paddle.set_flags({"FLAGS_flash_attn_version": 3})
    window = (shape.window - 1, 0) if shape.window else (-1, -1)
    return flash_attention_v3_varlen(
        *tensors, softmax_scale=shape.scale, causal=shape.causal, window_size=window, **arguments
    )


class _Flash(GatheredAttention):
    def __init__(self, operator: Callable[..., Any], batch: Batch, shape: AttentionShape, block_size: int) -> None:
        super().__init__(batch, shape, block_size)
        self._operator = operator
        firsts = batch.positions[batch.starts[:-1]]
        # The blocks behind a window have been given away.
        skipped = np.maximum(firsts - shape.window + 1, 0) if shape.window else np.zeros_like(firsts)
        lengths = batch.context_lengths - skipped
        key_starts = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
        owners = np.repeat(np.arange(len(lengths)), lengths)
        blocks, offsets = np.divmod(np.arange(len(owners)) - (key_starts[:-1] - skipped)[owners], block_size)
        entries = batch.block_tables[shape.group, owners, blocks].astype(np.int64) * block_size + offsets

        def call(first: int, last: int) -> tuple[slice, Tensor, dict[str, Any]]:
            queries, keys = batch.starts[first : last + 1], key_starts[first : last + 1]
            arguments = {
                "cu_seqlens_q": upload(queries - queries[0]),
                "cu_seqlens_k": upload((keys - keys[0]).astype(np.int32)),
                "max_seqlen_q": int(np.diff(queries).max()),
                "max_seqlen_k": int(np.diff(keys).max()),
            }
            rows = self.cache_rows(entries[keys[0] : keys[-1]]).flatten()
            return slice(int(queries[0]), int(queries[-1])), rows, arguments

        # Each call takes a run of sequences, which bounds how much is copied out at once.
        runs = key_starts[1:] * 2 * shape.kv_heads * shape.head_size // WORKING_ELEMENTS
        edges = [*np.unique(runs, return_index=True)[1], len(runs)]
        self._calls = [call(first, last) for first, last in pairwise(edges)]

    def __call__(self, queries: Tensor, keys: Tensor | None, values: Tensor | None, cache: Cache) -> Tensor:
        self.store(keys, values, cache)
        queries = queries.reshape([-1, self._shape.heads, self._shape.head_size])
        size = [-1, self._shape.kv_heads, self._shape.head_size]
        outputs = []
        for tokens, rows, arguments in self._calls:
            context = (paddle.gather(stored, rows).reshape(size) for stored in cache)
            outputs.append(self._operator(self._shape, queries[tokens].contiguous(), *context, **arguments)[0])
        return joined(outputs).flatten(1)


# Its masks end at the last key, so it serves every sequence. Paddle builds it for Hopper alone.
VERSION_3 = Kernel("flash_attention_v3_varlen", lambda batch: np.ones(len(batch.slots), bool), partial(_Flash, _call_3))
