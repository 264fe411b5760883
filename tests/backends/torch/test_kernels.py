from dataclasses import replace

import numpy as np
import pytest
import torch

from slotserve.backends.model import AttentionShape, RotaryShape
from slotserve.backends.model.reference import NumpyOps
from slotserve.backends.runtime.synthetic import trial_batch
from tests.support.attention import VARIANTS, assert_attention_matches

from .helpers import download, triton_ops
from .kernel_cases import ACTIVATIONS, PRECISIONS, TOLERANCES, assert_attention_after_context, beyond_int32


@pytest.fixture(scope="module")
def ops(kernel_device):
    return triton_ops(kernel_device, processors=7)


@pytest.mark.parametrize("variant", VARIANTS)
def test_attention(ops, variant, warnings):
    assert_attention_matches(ops, ops.weight, download, variant, head_size=40)
    assert warnings() == []  # or it was the portable operator that passed


@pytest.mark.parametrize(
    ("precision", "heads", "kv_heads", "head_size", "processors"),
    [("float32", 2, 2, 8, 1), ("float32", 20, 1, 96, 9), *((each, 7, 1, 256, 4) for each in PRECISIONS)],
)
def test_attention_reads_only_what_it_sees(kernel_device, precision, heads, kv_heads, head_size, processors):
    """Prompts come before and after decoding."""
    shape = AttentionShape(
        heads=heads, kv_heads=kv_heads, head_size=head_size, scale=0.1, group=1, window=70, sink_tokens=2
    )
    assert_attention_after_context(kernel_device, shape, [(200, 19), (300, 1), (3, 2)], precision, processors)


@pytest.mark.parametrize(
    ("window", "sink_tokens", "processors"), [(None, 0, 8), (550, 70, 8), (640, 0, 1), (129, 2, 1), (64, 0, 1)]
)
def test_prompts_after_a_long_context(kernel_device, window, sink_tokens, processors):
    """Tiles start on, just before and well after a chunk's edge, with their contexts whole or split."""
    shape = AttentionShape(
        heads=4, kv_heads=1, head_size=16, scale=0.5, group=0, window=window, sink_tokens=sink_tokens
    )
    assert_attention_after_context(kernel_device, shape, [(703, 34), (574, 9), (128, 5)], "float16", processors)


@pytest.mark.parametrize(
    "options",
    [
        {"heads": 40, "head_size": 576, "value_size": 512},  # in two sets of heads
        {"heads": 3, "head_size": 16, "soft_cap": 1.5, "sink_logits": (5.0, -2.0, 3.0)},
    ],
)
def test_options_hold_where_contexts_are_split(kernel_device, options):
    shape = AttentionShape(kv_heads=1, scale=0.1, group=0, window=None, **options)
    chunks = [(140, 2), (40, 1)] if shape.value_size else [(600, 9), (300, 1)]
    assert_attention_after_context(kernel_device, shape, chunks, "float16", processors=8)


@pytest.mark.parametrize("broken", [False, True])
def test_the_check_at_load_splits_a_prompts_context(kernel_device, monkeypatch, broken, warnings):
    """Even for a layer whose own window is too short for that."""
    from slotserve.backends.torch.cuda.attention import TritonAttention

    launch = TritonAttention._launch

    def spoil_split_prompts(self, output, queries, step, tiles, tiling, splits):
        if tiling is self._long and splits > 1 and step.batch.positions[0] >= tiling.least_chunks * self._chunk_keys:
            self.values[-8:] = 0
        launch(self, output, queries, step, tiles, tiling, splits)

    if broken:
        monkeypatch.setattr(TritonAttention, "_launch", spoil_split_prompts)
    ops = triton_ops(kernel_device, "float16")
    made = ops.attention(AttentionShape(heads=2, kv_heads=1, head_size=16, scale=1, group=0, window=8))
    assert (isinstance(made, TritonAttention), ops.graph_obstacle is None) == (not broken, not broken)
    assert ["after a long context" in text for text in warnings()] == [True] * broken


def test_tiles_of_no_tokens_touch_nothing(kernel_device):
    from slotserve.backends.torch.cuda.attention import TritonAttention
    from slotserve.backends.torch.cuda.step import KernelStep, Tiles

    class Padded(KernelStep):
        def tiles(self, short, long):
            empty = torch.tensor([[2**20, 2**30, 0]], dtype=torch.int32, device=kernel_device)
            return Tiles(*(torch.cat([empty, tiles, empty]) for tiles in super().tiles(short, long)))

    shape = AttentionShape(heads=4, kv_heads=1, head_size=16, scale=0.5, group=0, window=None)
    attention = TritonAttention(shape, 16, kernel_device, torch.float32, processors=6)
    attention.allocate(16)
    attention.keys.normal_()
    attention.values.normal_()
    batch, queries = trial_batch([(70, 1), (3, 9)], 16), torch.randn(10, 4, 16, device=kernel_device)
    padded, plain = (attention.attend(queries, step(batch, kernel_device, 16)) for step in (Padded, KernelStep))
    torch.testing.assert_close(padded, plain)


def test_a_cache_of_more_than_2_31_elements(kernel_device):
    from slotserve.backends.torch.cuda.attention import TritonAttention
    from slotserve.backends.torch.cuda.step import KernelStep

    shape = AttentionShape(heads=1, kv_heads=1, head_size=64, scale=0.1, group=0, window=None)
    ours, theirs = TritonAttention(shape, 16, kernel_device, torch.float16, 1), NumpyOps().attention(shape)
    far = 2**31 // (16 * 64)
    ours.allocate(1)
    theirs.allocate(4)
    ours.keys, ours.values = (beyond_int32(kernel_device, (far + 4) * 16 * 64) for _ in range(2))
    batch = trial_batch([(0, 9)], 16)
    inputs = np.random.default_rng(0).standard_normal((3, 9, 64), np.float32)
    step = KernelStep(replace(batch, block_tables=batch.block_tables + far), kernel_device, 16)
    result = ours(*torch.from_numpy(inputs).to(kernel_device, torch.float16), step)
    np.testing.assert_allclose(download(result), theirs(*inputs, batch), atol=1e-2, rtol=0)
    np.testing.assert_allclose(download(ours.keys[(far + 3) * 16 * 64 :][: 9 * 64]), inputs[1].ravel(), atol=1e-2)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_rows_wider_than_one_program(kernel_device, precision, warnings):
    ops, reference, rng = triton_ops(kernel_device, precision), NumpyOps(), np.random.default_rng(0)
    close = {"atol": TOLERANCES[precision], "rtol": TOLERANCES[precision]}
    fused = rng.standard_normal((4, 2200), np.float32)
    gated = ops.gate("silu", 1100)(ops.weight(fused))
    np.testing.assert_allclose(download(gated), reference.gate("silu", 1100)(fused), **close)

    table, widths = rng.uniform(-1, 1, (30, 2 * 46)).astype(np.float32), [6 * 184, 2 * 184, 728]
    batch = trial_batch([(27, 3), (4, 1)], 16)
    results = ops.rotary(table, RotaryShape(6, 2, 184))(*ops.split(ops.weight(fused), widths)[:2], ops.prepare(batch))
    expected = reference.rotary(table, RotaryShape(6, 2, 184))(*reference.split(fused, widths)[:2], batch)
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(download(result), wanted, **close)
    assert warnings() == []


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gate(ops, activation, warnings):
    gate = torch.linspace(-4, 4, 24, device=ops.device)[None]
    up = gate.cos()
    result = ops.gate(activation, 24)(torch.cat([gate, up], dim=1))
    torch.testing.assert_close(result, ACTIVATIONS[activation](gate) * up)
    assert warnings() == []


@pytest.mark.parametrize("precision", PRECISIONS)
def test_add_norm(kernel_device, precision, warnings):
    """One row's squares overflow float16, and another is so small that the epsilon counts."""
    ops, rng = triton_ops(kernel_device, precision), np.random.default_rng(0)
    weight = rng.uniform(0.5, 1.5, 2100).astype(np.float32)
    left, right = ops.weight(rng.standard_normal((2, 3, 2100), np.float32) * np.float32([[1], [1000], [0.01]]))
    normed, total = ops.add_norm(weight, 1e-3)(left, right)
    assert torch.equal(total, left + right)
    expected = NumpyOps().norm(weight, 1e-3)(download(total))
    np.testing.assert_allclose(download(normed), expected, atol=TOLERANCES[precision], rtol=0)
    assert warnings() == []


@pytest.mark.parametrize("precision", PRECISIONS)
def test_rotary_with_the_cache_write(kernel_device, precision):
    """Only a part of each head turns, rows are wider than one program, and a padding row writes nothing."""
    from slotserve.backends.torch.cuda.attention import TritonAttention
    from slotserve.backends.torch.cuda.rowwise import TritonRotary

    ops, reference, rng = triton_ops(kernel_device, precision), NumpyOps(), np.random.default_rng(0)
    shape = AttentionShape(heads=12, kv_heads=6, head_size=184, scale=1, group=1, window=None)
    table, widths = rng.uniform(-1, 1, (30, 2 * 46)).astype(np.float32), [12 * 184, 6 * 184, 6 * 184]
    fused, batch = rng.standard_normal((4, sum(widths)), np.float32), trial_batch([(15, 3), (4, 1)], 16, groups=2)
    batch.block_tables[0] = 0
    attention, step = TritonAttention(shape, 16, kernel_device, ops.dtype, 1), ops.prepare(batch)
    step.entries[1, 3] = -1
    caches = torch.zeros(2, 1 + 7 * 16, widths[1], dtype=ops.dtype, device=kernel_device)
    attention.keys, attention.values = caches[:, 1:]  # so that a write to entry -1 would show

    rotary = TritonRotary(ops.weight(table), 184)
    turned = attention.rotate_and_store(rotary, *ops.split(ops.weight(fused), widths), step)
    queries, keys, values = reference.split(fused, widths)
    queries, keys = reference.rotary(table, RotaryShape(12, 6, 184))(queries, keys, batch)
    expected = np.zeros(caches.shape, np.float32)
    expected[:, 1 + batch.cache_entries(1, 16)[:3]] = keys[:3], values[:3]
    np.testing.assert_allclose(download(turned), queries, atol=TOLERANCES[precision], rtol=0)
    np.testing.assert_allclose(download(caches), expected, atol=TOLERANCES[precision], rtol=0)
