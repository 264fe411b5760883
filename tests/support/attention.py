"""Holds any backend's attention to the NumPy one, in the variants that no tiny checkpoint reaches."""

import numpy as np

from slotserve.backends.model import AttentionShape
from slotserve.backends.model.reference import NumpyOps
from slotserve.backends.runtime.synthetic import trial_batch

VARIANTS = {
    "plain": {"window": None},
    "window": {"window": 21},
    "sinks": {"window": 21, "sink_tokens": 3},
    "encoder": {"window": None, "causal": False},
    "learned sinks": {"window": 21, "sink_logits": (3.0, -1.0, 0.5, 6.0, 2.0, -30.0)},
    "soft cap": {"window": None, "soft_cap": 1.5},
    "latent": {"window": None, "value_size": 5},
    "shared": {"window": None, "is_shared": True},
}
STEPS = [[(0, 300), (0, 2)], [(300, 40), (2, 1), (0, 17)], [(340, 1), (3, 1), (17, 1)]]


def assert_attention_matches(ops, upload, download, variant, *, head_size=64, tolerance=1e-4):
    shape = AttentionShape(heads=6, kv_heads=2, head_size=head_size, scale=0.2, group=0, **VARIANTS[variant])
    reference = NumpyOps(ops.block_size)
    ours, theirs = ops.attention(shape), reference.attention(shape)
    blocks = 3 * (340 // ops.block_size + 1) + 1
    rng = np.random.default_rng(0)
    for attention in (ours, theirs):
        attention.allocate(blocks + 1)
    for index, chunks in enumerate(STEPS if shape.causal else STEPS[:1]):
        batch = trial_batch(chunks, ops.block_size)
        if index == 2:  # one sequence carries on in a copy of its first block
            sources, targets = batch.block_tables[0, 1, :1].copy(), np.array([blocks], np.int32)
            batch.block_tables[0, 1, 0] = blocks
            ours.copy_blocks(sources, targets)
            theirs.copy_blocks(sources, targets)
        fused, widths = (
            rng.standard_normal((len(batch.tokens), 10 * head_size), np.float32),
            [n * head_size for n in (6, 2, 2)],
        )
        result = download(ours(*ops.split(upload(fused), widths), ops.prepare(batch)))
        np.testing.assert_allclose(result, theirs(*reference.split(fused, widths), batch), atol=tolerance, rtol=0)
        if shape.is_shared:
            queries = rng.standard_normal((len(batch.tokens), widths[0]), np.float32)
            result = download(ours(upload(queries), None, None, ops.prepare(batch)))
            np.testing.assert_allclose(result, theirs(queries, None, None, batch), atol=tolerance, rtol=0)
