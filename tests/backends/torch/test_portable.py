import threading

import numpy as np
import pytest
import torch

from slotserve.backends import Batch
from slotserve.backends.torch.arrays import TorchArrays
from slotserve.backends.torch.ops import TorchOps
from slotserve.backends.torch.runner import AcceleratorRunner
from slotserve.sampling import NumpyArrays, Sampler, SamplingParams, SlotBuffer
from tests.support.agreement import assert_matches_transformers
from tests.support.attention import VARIANTS, assert_attention_matches
from tests.support.checkpoints import FAMILIES, save_tiny
from tests.support.contract import assert_contract, assert_real_weights_agree
from tests.support.engines import generate, running_engine

from .helpers import backend, load_decoder
from .stand_in import HAS_GPU, TO_HOST, Memory

CPU = torch.device("cpu")
EVERY_RULE = {
    "temperature": 0.8,
    "top_k": 40,
    "top_p": 0.9,
    "min_p": 0.01,
    "repetition_penalty": 1.3,
    "frequency_penalty": 0.4,
    "presence_penalty": -0.3,
    "logit_bias": {5: 2.0, 9: -4.0},
    "min_tokens": 6,
    "stop_token_ids": frozenset({3}),
    "logprobs": 4,
    "temp_scaled_logprobs": True,
}


@pytest.mark.parametrize("family", FAMILIES)
async def test_family(tmp_path, family):
    await assert_matches_transformers(backend(), tmp_path, save_tiny(tmp_path, family, **FAMILIES[family]))


@pytest.mark.parametrize("variant", VARIANTS)
def test_attention(variant):
    assert_attention_matches(TorchOps(CPU, "float32"), torch.from_numpy, torch.Tensor.numpy, variant)


async def test_the_real_model(real_model):
    await assert_real_weights_agree(backend(), real_model, kv_cache_tokens=4096, threads=1)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
async def test_contract(tmp_path, dtype):
    save_tiny(tmp_path, "llama", dtype="bfloat16")
    await assert_contract(backend(), tmp_path, dtype=dtype, threads=1)


def test_sampler_draws_what_numpy_draws():
    rng, rows = np.random.default_rng(0), np.arange(64, dtype=np.int32)
    slots = SlotBuffer.allocate(len(rows), 20)
    for row in rows:
        rules = {name: value for name, value in EVERY_RULE.items() if rng.random() < 0.5}
        params = SamplingParams(**{"temperature": row % 2, "seed": int(row), "max_tokens": 20, **rules})
        slots.assign(row, params, rng.integers(12, size=rng.integers(4, 20)).tolist(), prompt_length=4)
    logits = rng.standard_normal((len(rows), 3000), np.float32) * 3
    logits[:, :12] += 6  # so that the penalised tokens matter
    logits[0, [70, 2000]] = 50  # a tie
    slots.logprob_count[0] = -1

    ours, theirs = (
        Sampler(arrays, slots).sample(arrays.upload(logits.copy()), rows, slots.length)
        for arrays in (TorchArrays(torch.device("cuda") if HAS_GPU else CPU), NumpyArrays())
    )
    assert ours.tokens == theirs.tokens
    assert ours.tokens[0] == 70
    assert ours.logprobs.keys() == theirs.logprobs.keys() != set()
    for row, expected in theirs.logprobs.items():
        assert ours.logprobs[row].logprob == pytest.approx(expected.logprob, abs=1e-4)
        assert dict(ours.logprobs[row].top) == pytest.approx(dict(expected.top), abs=1e-4)


def test_noise_is_numpys():
    keys, arrays = np.random.default_rng(0).integers(2**32, size=(4, 2)), TorchArrays(CPU)
    noise = arrays.download(arrays.gumbel(arrays.upload(keys), 150_000))
    np.testing.assert_allclose(noise, NumpyArrays().gumbel(keys, 150_000), atol=1e-5, rtol=0)


async def test_one_transfer_to_the_host_a_step(tmp_path, monkeypatch):
    save_tiny(tmp_path, "llama")
    transfers, seen = [], []

    def watch(name):
        method = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda *args: transfers.append(name) or method(*args))

    def look(logits, draws):
        seen.append((torch.is_inference_mode_enabled(), torch.get_num_threads(), threading.current_thread().name))

    async with running_engine(backend(), tmp_path, logits_processors=[look], threads=3) as engine:
        for name in TO_HOST:
            watch(name)
        output = await generate(engine, range(10, 30), max_tokens=6, **EVERY_RULE)
    assert len(output.logprobs) == 6
    assert transfers == ["cpu", "numpy"] * 6
    assert set(seen) == {(True, 3, "slotserve-device")}
    assert not torch.is_inference_mode_enabled()


@pytest.mark.parametrize(("vocab_size", "head_dim"), [(20_000, 12), (203, 128)], ids=["sampler", "attention"])
def test_the_profile_leaves_room_for_real_steps(tmp_path, monkeypatch, vocab_size, head_dim):
    """With a cache of all that the profile calls free, large steps fit, and one of them nearly fills the device."""
    save_tiny(tmp_path, "llama", vocab_size=vocab_size, head_dim=head_dim)
    memory = Memory(total=2**27)
    monkeypatch.setattr(torch, "get_device_module", lambda device: memory)
    slots, rows = SlotBuffer.allocate(16, 512), np.arange(16, dtype=np.int32)
    for slot in rows:
        slots.assign(slot, SamplingParams(**EVERY_RULE), [1] * 511, prompt_length=9)

    with memory:
        runner = AcceleratorRunner(load_decoder(tmp_path, TorchOps(CPU, "float32"), 512), 100, 16)
        free = runner.free_memory()
        runner.allocate([free // sum(runner.model.block_bytes)])
        memory.reset_peak_memory_stats(CPU)
        sampler = Sampler(TorchArrays(CPU), slots)
        for counts in ([100], [1] * 16, [85, *[1] * 15]):
            positions = np.concatenate([np.arange(511 - count, 511, dtype=np.int32) for count in counts])
            starts, some = np.cumsum([0, *counts], dtype=np.int32), rows[: len(counts)]
            tables = np.arange(len(counts) * 32, dtype=np.int32).reshape(1, -1, 32)
            batch = Batch(some, starts, positions % 200, positions, tables, starts[1:] - 1, rows[:0], rows[:0])
            sampler.sample(runner.head(runner.forward(batch), batch.draw_at), some, slots.length[some])
    room = memory.total - free
    assert memory.total - room // 4 < memory.peak <= memory.total


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_cache_on_the_host_starts_as_zeros_like_an_accelerators(tmp_path, precision):
    """The allocator hands back what has just been freed, and the stand-ins for accelerators would read that."""
    save_tiny(tmp_path, "qwen3_5_text", **FAMILIES["qwen3_5_text"])
    model = load_decoder(tmp_path, TorchOps(CPU, precision), 48)
    for _ in range(3):
        model.allocate([4, 4])
        caches = [cache for _, attention in model.attentions for cache in attention.caches]
        for cache in [*caches, *(layer.states for _, layer in model.recurrences)]:
            assert not cache.any()
            cache.fill_(torch.nan)
