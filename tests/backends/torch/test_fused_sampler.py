"""The Triton sampler against NumPy's."""

import random

import numpy as np
import pytest
import torch

from slotserve.backends.torch.arrays import TorchArrays
from slotserve.sampling import NumpyArrays, Sampler, SamplingParams, SlotBuffer
from tests.support.checkpoints import save_tiny
from tests.support.waits import waits_per_step

from .helpers import backend

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy meets infinities


@pytest.fixture
def fused(kernel_device):
    from slotserve.backends.torch.cuda.sampling import TritonArrays

    return TritonArrays(kernel_device)


def assigned(params, histories=None, context=8):
    """The rows take the slots in reverse."""
    slots, order = SlotBuffer.allocate(len(params), context), np.arange(len(params), dtype=np.int32)[::-1]
    for slot, each, (prompt, output) in zip(order, params, histories or [([0], [])] * len(params), strict=True):
        slots.assign(slot, each, prompt + output, prompt_length=len(prompt))
    return slots, order


def sample(arrays, slots, order, logits, processors=()):
    return Sampler(arrays, slots, processors).sample(arrays.upload(logits.copy()), order, slots.length[order])


SHAPES = {
    "flat": lambda rng, size: rng.standard_normal(size) * 0.3,
    "peaked": lambda rng, size: rng.standard_normal(size) * 4,
    "tied": lambda rng, size: np.round(rng.standard_normal(size)) - 3,
    "mostly masked": lambda rng, size: np.where(rng.random(size) < 0.004, rng.random(size), [[-1e30], [-np.inf]] * 6),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_floors_and_noise_give_numpys_tokens(fused, shape):
    """The vocabulary is more than one chunk, and ends in the middle of a group."""
    rng = random.Random(shape)
    floors = [{}, {"top_p": 0.0}, {"top_p": 0.02}, {"top_p": 0.6}, {"min_p": 0.5}, {"top_k": 1}, {"top_k": 40}]
    floors += [{"top_k": 900}, {"top_k": 10**6, "min_p": 1.0}, {"top_k": 30, "top_p": 0.3}]
    floors += [{"top_k": 200, "top_p": 0.5, "min_p": 0.1}, {"temperature": 0, "top_p": 0.5}]
    params = [SamplingParams(**{"seed": rng.getrandbits(64), "temperature": rng.uniform(0.4, 2)} | f) for f in floors]
    logits = SHAPES[shape](np.random.default_rng(0), (len(floors), 4300)).astype(np.float32)
    slots, order = assigned(params)
    drawn = sample(fused, slots, order, logits)
    assert drawn == sample(NumpyArrays(), slots, order, logits)
    assert not drawn.failed


@pytest.mark.parametrize("floor", [{"top_k": 3}, {"top_p": 0.55}, {"min_p": 0.975}, {"top_k": 4, "top_p": 0.7}])
def test_a_floor_keeps_its_last_token_and_not_the_next(fused, floor):
    logits = np.full((16, 130), -20, np.float32)
    logits[:, [129, 5, 6, 70, 7]] = [0, -0.01, -0.02, -0.03, -0.04]
    slots, order = assigned([SamplingParams(seed=seed, **floor) for seed in range(len(logits))])
    assert set(sample(fused, slots, order, logits).tokens) == {129, 5, 6}


def test_the_rules_leave_numpys_very_logits(fused):
    """Histories repeat their ids, and run past one block of the kernel."""
    rng = random.Random(0)
    rules = {
        "repetition_penalty": 1.3,
        "frequency_penalty": 0.37,
        "presence_penalty": -0.6,
        "logit_bias": {0: 2.5, 7: -1.0, 299: 4.0},
        "min_tokens": 6,
    }
    chosen = [*({name: value} for name, value in rules.items()), {}, rules, rules, rules]
    params = [SamplingParams(seed=1, stop_token_ids=frozenset({7, 8}), **each) for each in chosen]
    sizes = [(3, 5)] * 6 + [(4, 0), (2, 6), (1100, 1200)]
    histories = [(rng.choices(range(5, 200), k=prompt), rng.choices(range(9), k=output)) for prompt, output in sizes]
    slots, order = assigned(params, histories, context=2300)
    logits, seen = np.random.default_rng(0).standard_normal((len(params), 300), np.float32), []

    def look(logits, draws):
        seen.append(draws.arrays.download(logits).copy())

    assert sample(fused, slots, order, logits, [look]) == sample(NumpyArrays(), slots, order, logits, [look])
    np.testing.assert_array_equal(*seen)
    assert (seen[0] != logits).any(axis=1).tolist() == [bool(each) for each in chosen]


@pytest.mark.parametrize("kind", ["fused", "portable"])
def test_masks_bar_the_tokens_whose_bit_is_clear(fused, kind):
    arrays = fused if kind == "fused" else TorchArrays(fused.device)
    rng, rows = np.random.default_rng(0), np.array([2, 0])
    logits, allowed = rng.standard_normal((3, 1100), np.float32), rng.random((2, 1120)) < 0.5
    ours = arrays.upload(logits)
    arrays.mask(ours[:, :1090], rows, np.packbits(allowed, axis=1, bitorder="little").view(np.int32))
    logits[rows, :1090] = np.where(allowed[:, :1090], logits[rows, :1090], -1e30)
    np.testing.assert_array_equal(arrays.download(ours), logits)


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_numbers_fail_their_own_row(fused, temperature):
    logits = np.zeros((6, 70), np.float32)
    logits[:3] = [[np.nan], [-np.inf], [-1e30]]
    logits[3, 69] = np.inf
    logits[4, 3] = np.nan
    slots, order = assigned([SamplingParams(temperature=temperature, top_k=3, top_p=0.5, min_p=0.1)] * 6)
    drawn = sample(fused, slots, order, logits)
    assert drawn.failed.keys() == {0, 1, 2, 3, 4}
    assert all(0 <= token < 70 for token in drawn.tokens)  # the next step may already be reading them


def test_the_noise_is_numpys(fused):
    """A tile's score is its logit plus its noise, so one unmasked token in each tile shows that token's noise."""
    from slotserve.backends.torch.cuda.kernels import draw

    keys = np.array([[2**32 - 5, 2**31 + 9]])
    noise = NumpyArrays().gumbel(keys, 8 * 1024).reshape(8, 1024)
    places = np.where(np.arange(8) % 2, noise.argmax(axis=1), noise.argmin(axis=1))
    logits = np.where(np.arange(1024) == places[:, None], 0, -np.inf).astype(np.float32).reshape(1, -1)
    logits, table, temperature = map(fused.upload, (logits, np.array([[0, 0, *keys[0]]]), np.ones(1, np.float32)))
    summaries = logits.new_empty(8, 4)
    draw.summarize[1, 8](logits, 0, table, temperature, logits.new_empty(128), summaries, 8 * 1024)
    np.testing.assert_allclose(fused.download(summaries)[:, 0], noise[np.arange(8), places], atol=1e-4, rtol=0)


def test_a_kernel_that_fails_its_check_gives_way_to_the_portable_sampler(fused, monkeypatch, warnings):
    from slotserve.backends.torch.cuda.sampling import TritonArrays, checked_arrays

    assert type(checked_arrays(fused.device, 203)) is TritonArrays
    assert warnings() == []
    monkeypatch.setattr(TritonArrays, "penalize", lambda *arguments: None)
    assert type(checked_arrays(fused.device, 203)) is TorchArrays
    (warning,) = warnings()
    assert "the portable one runs instead: it drew other tokens" in warning


async def test_a_sampling_step_runs_the_kernels_and_waits_for_the_host_once(tmp_path, cuda, monkeypatch, warnings):
    monkeypatch.setattr(TorchArrays, "argmax", None)  # which any portable draw would need
    save_tiny(tmp_path, "llama", num_hidden_layers=1, num_key_value_heads=1)
    config = {"dtype": "float32", "max_num_batched_tokens": 4, "max_num_seqs": 1, "max_model_len": 16}
    assert await waits_per_step(backend("cuda"), tmp_path, kv_cache_tokens=160, **config) == 1
    assert warnings() == []


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
@pytest.mark.parametrize("vocab_size", [128_256, 262_144])
def test_a_full_batch_of_a_real_vocabulary(fused, vocab_size):
    rng = np.random.default_rng(0)
    rules = {"top_k": 50, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 1.2, "frequency_penalty": 0.3}
    chosen = [{name: value for name, value in rules.items() if rng.random() < 0.4} for _ in range(256)]
    logits = rng.standard_normal((256, vocab_size), np.float32) * rng.uniform(0.3, 4, (256, 1)).astype(np.float32)
    histories = [([0], rng.choice(np.argsort(-row)[:40], 3000).tolist()) for row in logits]
    slots, order = assigned([SamplingParams(seed=seed, **each) for seed, each in enumerate(chosen)], histories, 4096)
    assert sample(fused, slots, order, logits) == sample(NumpyArrays(), slots, order, logits)
