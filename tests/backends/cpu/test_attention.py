"""The attention kernel over contexts of several segments, which a few rows share out between threads."""

import numpy as np
import pytest

from slotserve.backends.cpu.library import Library, built_levels
from slotserve.backends.cpu.ops import KernelOps
from slotserve.backends.cpu.panels import Format, Packer
from slotserve.backends.cpu.program import Program
from slotserve.backends.model import AttentionShape
from slotserve.backends.model.reference import NumpyOps
from slotserve.backends.runtime.synthetic import trial_batch

LENGTH, HEAD_SIZE, BLOCKS = 1600, 40, 160
WIDTHS = [heads * HEAD_SIZE for heads in (6, 2, 2)]
VARIANTS = {
    "plain": {"window": None},
    "window": {"window": 700},
    "sinks": {"window": 70, "sink_tokens": 3},
    "learned sinks and a soft cap": {"window": None, "sink_logits": (3.0, -1.0, 0.5, 90.0, 8.0, -30.0), "soft_cap": 4},
    "latent": {"window": None, "value_size": 33},
    "latent in a window": {"window": 70, "sink_tokens": 3, "value_size": 32},
}


def attend_in_steps(level, threads, shape, fused, cuts, cache_format=Format.FLOAT32):
    library = Library(level, threads)
    ops = KernelOps(library, Packer(library, None), cache_format, "float32")
    attention, ops.program = ops.attention(shape), Program(library, LENGTH)
    attention.allocate(BLOCKS)
    given = ops.program.matrix(ops.step.rows, fused.shape[1])
    out, results = attention(*ops.split(given, WIDTHS), ops.step), []
    for start, end in zip([0, *cuts], [*cuts, LENGTH], strict=True):
        ops.prepare(trial_batch([(start, end - start)], ops.block_size))
        given.values()[:] = fused[start:end]
        ops.program.run()
        results.append(out.values().copy())
    return np.concatenate(results)


@pytest.mark.parametrize("level", built_levels())
@pytest.mark.parametrize("variant", VARIANTS)
def test_long_contexts_match_numpy_and_no_split_changes_a_bit(level, variant):
    rng = np.random.default_rng(0)
    shape = AttentionShape(heads=6, kv_heads=2, head_size=HEAD_SIZE, scale=0.5, group=0, **VARIANTS[variant])
    fused = rng.standard_normal((LENGTH, sum(WIDTHS)), np.float32)
    reference = NumpyOps(32)
    expected = reference.attention(shape)
    expected.allocate(BLOCKS)

    whole = attend_in_steps(level, 1, shape, fused, [])
    np.testing.assert_allclose(
        whole, expected(*reference.split(fused, WIDTHS), trial_batch([(0, LENGTH)], 32)), atol=1e-4
    )
    for threads in (2, 5):
        cuts = np.cumsum(rng.choice([1, 1, 1, 2, 3, 9, 60], LENGTH))
        np.testing.assert_array_equal(attend_in_steps(level, threads, shape, fused, cuts[cuts < LENGTH]), whole)


@pytest.mark.parametrize("level", built_levels())
def test_a_latent_cache_in_float16_changes_nothing_that_it_holds_exactly(level):
    shape = AttentionShape(heads=6, kv_heads=2, head_size=HEAD_SIZE, scale=0.5, group=0, **VARIANTS["latent"])
    fused = np.random.default_rng(0).standard_normal((LENGTH, sum(WIDTHS))).astype(np.float16)
    halves, floats = (attend_in_steps(level, 1, shape, fused, [], each) for each in (Format.FLOAT16, Format.FLOAT32))
    np.testing.assert_array_equal(halves, floats)
