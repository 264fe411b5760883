"""The Triton attention under context parallelism."""

from functools import partial

import pytest
import torch

from slotserve.backends.model import AttentionShape
from slotserve.backends.runtime.context_share import ContextShare
from slotserve.backends.runtime.synthetic import trial_batch
from slotserve.backends.torch.partial_attention import PortablePartial

from .helpers import triton_ops
from .kernel_cases import TOLERANCES

SHAPE = partial(AttentionShape, heads=4, kv_heads=1, head_size=12, scale=0.5, group=0)
# A prompt after a long context, decoding, and contexts so short that some ranks hold none of them.
CHUNKS = [(1150, 34), (700, 1), (0, 3)]


@pytest.mark.parametrize(
    ("share", "window", "sink_tokens", "precision", "processors"),
    [
        (ContextShare(2, 1, 1), None, 0, "float16", 8),
        (ContextShare(2, 0, 16), 550, 70, "float16", 1),
        (ContextShare(3, 2, 4), 300, 9, "float32", 8),
        (ContextShare(3, 1, 16), 3, 0, "float16", 8),
        (ContextShare(8, 7, 8), 1, 0, "float32", 1),
    ],
)
def test_a_ranks_part_matches_the_portable_one(kernel_device, share, window, sink_tokens, precision, processors):
    """Every entry that no query sees holds NaN."""
    from slotserve.backends.torch.cuda.attention import TritonPartial
    from slotserve.backends.torch.cuda.step import KernelStep

    shape, dtype, span = SHAPE(window=window, sink_tokens=sink_tokens), getattr(torch, precision), 16 * share.ranks
    batch, generator = trial_batch(CHUNKS, span), torch.Generator().manual_seed(0)
    cache = torch.full((2, batch.block_tables.max() + 1, 16, 1, 12), torch.nan)
    for (first, _), table in zip(CHUNKS, batch.block_tables[0], strict=True):
        held = [position for position in range(first) if position // share.interleave % share.ranks == share.rank]
        for index, position in enumerate(held):
            if shape.sees(first, position):
                cache[:, table[index // 16], index % 16] = torch.randn(2, 1, 12, generator=generator)
    inputs = torch.randn(len(batch.tokens), 6 * 12, generator=generator).to(kernel_device, dtype)

    def run(attention):
        attention.keys, attention.values = cache.to(kernel_device, dtype, copy=True)
        part = attention(*inputs.split([48, 12, 12], dim=1), KernelStep(batch, kernel_device, span))
        return part[..., :-1], part[..., -1].clamp(min=-1e6), attention.keys, attention.values

    ours = run(TritonPartial(shape, share, 16, kernel_device, dtype, processors))
    theirs = run(PortablePartial(shape, share, 16, kernel_device, dtype))
    assert all(tensor.isfinite().all() for tensor in ours[:2])
    torch.testing.assert_close(ours, theirs, atol=TOLERANCES[precision], rtol=0, equal_nan=True)


@pytest.mark.parametrize("broken", [False, True])
def test_the_check_at_load_sees_a_wrong_log_sum_exp(kernel_device, monkeypatch, warnings, broken):
    from slotserve.backends.torch.cuda.attention import TritonPartial

    def in_base_two(*args, call=TritonPartial.__call__):
        part = call(*args)
        part[..., -1] *= 1.4427
        return part

    if broken:
        monkeypatch.setattr(TritonPartial, "__call__", in_base_two)
    ops = triton_ops(kernel_device, processors=1)
    ops.share_context(ContextShare(2, 1, 2))
    assert type(ops.partial_attention(SHAPE(window=None))) is (PortablePartial if broken else TritonPartial)
    assert bool(warnings()) == bool(ops.graph_obstacle) == broken


def test_a_latent_part_with_a_soft_cap_passes_the_check(kernel_device):
    from slotserve.backends.torch.cuda.attention import TritonPartial

    ops = triton_ops(kernel_device, processors=4)
    ops.share_context(ContextShare(2, 1, 2))
    assert isinstance(ops.partial_attention(SHAPE(window=None, value_size=7, soft_cap=9.0)), TritonPartial)
