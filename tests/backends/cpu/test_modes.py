"""int8, int4, the fp16 cache and bf16 arithmetic, against exact products and transformers; and the C sampler."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from slotserve.backends import StartupError
from slotserve.backends.cpu.arrays import KernelArrays
from slotserve.backends.cpu.library import Library
from slotserve.backends.cpu.panels import Format
from slotserve.backends.runtime.synthetic import trial_batch
from slotserve.sampling import NumpyArrays
from slotserve.sampling.arrays import MASKED
from tests.backends.cpu.test_determinism import assert_one_answer
from tests.backends.cpu.test_panels import every_level, project
from tests.support.agreement import assert_matches_transformers
from tests.support.checkpoints import FAMILIES, oracle_logprobs, save_tiny
from tests.support.engines import cpu, generate, running_engine

MODES = {
    "int8": ({}, {"quantization": "int8"}),
    "int4": ({}, {"quantization": "int4"}),
    "fp16 cache": ({"kv_dtype": "float16"}, {}),
    "bf16 arithmetic": ({"arithmetic": "bfloat16"}, {}),
}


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
