"""Attention over a rank's share of each context. The parallel tests run it between real ranks."""

from functools import partial

import pytest
import torch

from slotserve.backends.ascend.attention_partial import InferPartial
from slotserve.backends.model import AttentionShape
from slotserve.backends.runtime.context_share import ContextShare
from slotserve.backends.runtime.synthetic import synthetic_batch
from slotserve.backends.torch.ops import TorchOps
from slotserve.backends.torch.partial_attention import AllRanks, PortablePartial

from .standin import FUSED_ATTENTION
from .test_chips import ascend_ops

SHAPE = partial(AttentionShape, heads=2, kv_heads=1, head_size=64, scale=0.2, group=0)


def shared_ops(share):
    ops = ascend_ops(sampler="host")
    ops.share_context(share)
    return ops


@pytest.mark.parametrize("share", [ContextShare(2, 0, 1), ContextShare(2, 1, 128)])
def test_sequences_that_list_more_blocks_than_the_cache_has(npu, fallbacks, share):
    """Five of them go on from one cached block, in steps with and without prompts."""
    ops, shape = shared_ops(share), SHAPE(window=None)
    assert isinstance(ops.partial_attention(shape), InferPartial)
    assert fallbacks() == []
    assert ops.uncapturable
    fused = AllRanks(
        partial(InferPartial, block_size=128, dtype=ops.dtype, npu=ops._npu, masks=ops._masks), share, shape
    )
    portable = TorchOps.attention(ops, shape)
    fused.allocate(6)
    portable.allocate(6)
    tables = [[0, own] for own in range(1, 6)]
    for chunks in ([(0, 256)], [(256, count) for count in range(1, 6)], [(256 + count, 1) for count in range(1, 6)]):
        step = ops.prepare(synthetic_batch(chunks, tables[: len(chunks)], 1))
        inputs = ops.check.random(len(step.batch.tokens), 256, seed=chunks[0][0]).split([128, 64, 64], dim=1)
        npu.calls.clear()
        torch.testing.assert_close(fused(*inputs, step), portable(*inputs, step), atol=0.03, rtol=0)
    assert npu.calls[FUSED_ATTENTION] > share.ranks


@pytest.mark.parametrize(("chip", "window", "reason"), [("A2", 30, "a sliding window"), ("310P", None, "a 310P")])
def test_the_portable_one_runs_with_a_reason(npu, fallbacks, window, reason):
    assert type(shared_ops(ContextShare(2, 1, 4)).partial_attention(SHAPE(window=window))) is PortablePartial
    (warning,) = fallbacks()
    assert "context-parallel" in warning
    assert reason in warning


def test_a_wrong_log_sum_exp_fails_the_check_at_load(npu, fallbacks):
    kernel = npu.kernels[FUSED_ATTENTION]

    def in_base_two(*args, **options):
        output, log_sum = kernel(*args, **options)
        return output, log_sum * 1.4427

    npu.kernels[FUSED_ATTENTION] = in_base_two
    assert type(shared_ops(ContextShare(2, 0, 1)).partial_attention(SHAPE(window=None))) is PortablePartial
    (warning,) = fallbacks()
    assert warning.startswith(f"{InferPartial.name} failed its check")
