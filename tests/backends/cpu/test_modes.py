"""int8, int4, the fp16 cache and bf16 arithmetic, against exact products and transformers; and the C sampler."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from slotserve.backends import StartupError
from slotserve.backends.cpu.arrays import KernelArrays
from slotserve.backends.cpu.library import Library, built_levels
from slotserve.backends.cpu.ops import KernelOps
from slotserve.backends.cpu.panels import Format, Packer
from slotserve.backends.cpu.program import Program
from slotserve.backends.runtime.synthetic import trial_batch
from slotserve.sampling import NumpyArrays
from slotserve.sampling.arrays import MASKED
from tests.backends.cpu.test_determinism import assert_one_answer
from tests.support.agreement import assert_matches_transformers
from tests.support.checkpoints import FAMILIES, oracle_logprobs, save_tiny
from tests.support.engines import cpu, generate, running_engine

MODES = {
    "int8": ({}, {"quantization": "int8"}),
    "int4": ({}, {"quantization": "int4"}),
    "fp16 cache": ({"kv_dtype": "float16"}, {}),
    "bf16 arithmetic": ({"arithmetic": "bfloat16"}, {}),
}
every_level = pytest.mark.parametrize("level", built_levels())


def project(level, paired, weight, rows, threads=2):
    library = Library(level, threads)
    ops = KernelOps(library, Packer(library, None, paired), Format.FLOAT32, "float32")
    linear, ops.program = ops.linear(weight), Program(library, len(rows))
    given = ops.program.matrix(np.array([len(rows)]), rows.shape[1])
    result = linear(given)
    given.values()[:] = rows
    ops.program.run()
    return result.values().copy()


@every_level
@pytest.mark.parametrize("paired", [None, Format.INT8, Format.BFLOAT16_PAIRS])
def test_no_count_of_rows_outputs_or_threads_changes_a_bit(level, paired):
    """Each count of rows has its own tile, and a few rows take one to four panels at once."""
    rng = np.random.default_rng(0)
    weight, rows = rng.standard_normal((450, 300), np.float32), rng.standard_normal((26, 300), np.float32)
    whole = project(level, paired, weight, rows, threads=1)
    assert np.linalg.norm(whole - rows @ weight.T) / np.linalg.norm(whole) < 0.015
    for count in [*range(1, 26), *[1, 2, 3, 4] * 8]:
        outputs, threads = int(rng.integers(1, 450)), int(rng.integers(1, 6))
        part = project(level, paired, weight[:outputs], rows[:count], threads)
        np.testing.assert_array_equal(part, whole[:count, :outputs])


def test_int8_is_near_the_exact_product_and_the_same_on_every_level():
    rng = np.random.default_rng(0)
    weight, rows = rng.standard_normal((45, 331), np.float32), rng.standard_normal((14, 331), np.float32)
    rows[:, 40] *= 1000  # an outlier must cost only its own group its precision
    weight[:, 40] = 0
    rows[:, 32:40] = rows[:, 41:64] = 0
    results = [project(level, Format.INT8, weight, rows) for level in built_levels()]
    assert np.linalg.norm(results[0] - rows @ weight.T) / np.linalg.norm(rows @ weight.T) < 0.015
    for result in results:
        np.testing.assert_allclose(result, results[0], atol=1e-4)


@every_level
def test_int8_sums_cannot_overflow_and_a_bad_row_harms_no_other(level):
    """Weights that equal the inputs, or their negation, give the largest sums that the norms allow."""
    rng = np.random.default_rng(0)
    rows = (rng.choice([-1, 1, 1], (300, 64)) * (rng.random((300, 64)) < np.linspace(0.03, 1.2, 300)[:, None])).astype(
        np.float32
    )
    rows = np.concatenate([rows, np.abs(rows), -np.abs(rows), np.zeros((3, 64), np.float32)])
    weight = rows.copy()
    rows[-2, 5], rows[-1, 9] = np.nan, np.inf
    result = project(level, Format.INT8, weight, rows)
    np.testing.assert_allclose(result[:-2], rows[:-2] @ weight.T, rtol=0.03, atol=0.3)
    assert np.isnan(result[-2:]).all()
    assert (project(level, Format.INT8, np.ones((1, 64), np.float32), np.full((1, 64), 1e-23, np.float32)) >= 0).all()


@every_level
def test_bf16_arithmetic_equals_torchs_rounding(level):
    weight, rows = torch.randn(45, 131, generator=torch.manual_seed(0)), torch.randn(14, 131)
    expected = rows.bfloat16().float() @ weight.bfloat16().float().T
    np.testing.assert_allclose(project(level, Format.BFLOAT16_PAIRS, weight.numpy(), rows.numpy()), expected, atol=1e-4)


@every_level
@pytest.mark.parametrize(("mode", "tolerance"), [("fp16 cache", 0.02), ("bf16 arithmetic", 0.25), ("int8", 0.6)])
async def test_reduced_precision_stays_near_transformers(tmp_path, level, mode, tolerance):
    oracle = save_tiny(tmp_path, "llama", dtype="bfloat16", tie_word_embeddings=True)
    await assert_matches_transformers(
        cpu(isa=level, **MODES[mode][0]), tmp_path, oracle, tolerance=tolerance, **MODES[mode][1]
    )


@every_level
@pytest.mark.parametrize("mode", MODES)
async def test_one_seed_gives_one_answer_in_every_mode(tmp_path, level, mode):
    save_tiny(tmp_path, "qwen3_moe", dtype="bfloat16", **FAMILIES["qwen3_moe"])
    options, config = MODES[mode]
    assert await assert_one_answer(tmp_path, lambda: cpu(isa=level, **options), chunks=(7, 256), **config) > 0


async def test_int8_keeps_the_real_models_likelihood(real_model, oracle):
    model, tokenizer = oracle
    tokens = tokenizer(np.linalg.svd.__doc__).input_ids[:400]
    async with running_engine(cpu(), real_model, quantization="int8") as engine:
        output = await generate(engine, tokens, max_tokens=0, logprobs=0, prompt_logprobs=True)
    exact = oracle_logprobs(model, tokens)[range(len(tokens) - 1), tokens[1:]]
    assert np.exp(exact.mean() - np.mean([entry.logprob for entry in output.prompt_logprobs])) == pytest.approx(
        1, abs=0.02
    )


async def test_a_last_layer_that_was_deferred_runs_when_its_result_is_wanted(tmp_path):
    save_tiny(tmp_path, "llama")
    backend, rows = cpu(), np.arange(9, dtype=np.int32)
    async with running_engine(backend, tmp_path):
        runner, batch = backend.loaded.runners[0], replace(trial_batch([(0, 9)], 32), tokens=rows + 5)
        deferred = runner.head(runner.forward(batch), rows).copy()
        np.testing.assert_array_equal(deferred, runner.head(runner.forward(replace(batch, draw_at=rows)), rows))


async def test_modes_that_exclude_each_other_are_refused(tmp_path):
    save_tiny(tmp_path, "llama")
    for backend in (cpu(isa="numpy"), cpu(arithmetic="bfloat16")):
        with pytest.raises(StartupError, match="--quantization"):
            async with running_engine(backend, tmp_path, quantization="int8"):
                pass


@every_level
@pytest.mark.parametrize("width", [5, 203, 20_011])
def test_the_c_sampler_equals_the_shared_one(level, width):
    ours, shared, rng = KernelArrays(Library(level, 2)), NumpyArrays(), np.random.default_rng(width)
    logits = (rng.normal(size=(200, width + 3)) * rng.choice([0.01, 1, 3, 50], (200, 1))).astype(np.float32)[:, :width]
    logits[::7], logits[1::7, ::2] = logits[::7].round(), MASKED
    floor = np.where(rng.random((200, 1)) < 0.5, MASKED, np.median(logits, axis=1, keepdims=True)).astype(np.float32)
    keys, noisy = rng.integers(2**32, size=(200, 2)), rng.random((200, 1)) < 0.9
    np.testing.assert_array_equal(ours.draw(logits, floor, keys, noisy), shared.draw(logits, floor, keys, noisy))
    np.testing.assert_array_equal(ours.top(logits, 5), shared.top(logits, 5))
    counts = rng.integers(1, min(width, 100), size=200)
    np.testing.assert_array_equal(ours.kth_largest(logits, counts), shared.kth_largest(logits, counts))

    top_p = rng.choice([0, 0.1, 0.5, 0.9, 0.99], (200, 1)).astype(np.float32)
    weights = np.where(logits >= floor, np.exp(logits - logits.max(axis=1, keepdims=True)), 0)
    kept = [(weights * (logits >= arrays.nucleus_floor(logits, top_p, floor))).sum(axis=1) for arrays in (ours, shared)]
    assert np.isclose(*kept, rtol=1e-6).mean() > 0.95  # the rest differ by a token that rounding puts on the edge
    np.testing.assert_allclose(*kept, rtol=0.02)


@every_level
def test_the_c_sampler_survives_rows_that_are_not_numbers(level):
    ours, logits = KernelArrays(Library(level, 1)), np.array([[np.nan] * 9, [np.inf] * 9, [MASKED] * 9], np.float32)
    floor = np.full((3, 1), MASKED, np.float32)
    cuts = ours.nucleus_floor(logits, np.full((3, 1), 0.5, np.float32), floor)
    tokens = ours.draw(logits, cuts, np.ones((3, 2), np.int64), np.ones((3, 1), bool))
    assert ((tokens >= 0) & (tokens < 9)).all()
    assert (ours.top(logits, 3)[1] < 9).all()
