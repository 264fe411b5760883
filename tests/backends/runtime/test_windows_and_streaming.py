import gc
import weakref

import numpy as np
import pytest
import torch

from slotserve.backends import StartupError
from slotserve.backends.paddle import PaddleBackend
from slotserve.backends.torch.moving import TorchMover
from tests.backends.torch.helpers import backend as torch_on_cpu
from tests.support.checkpoints import FAMILIES, save_tiny
from tests.support.engines import cpu, generate, running_engine
from tests.support.http import until


def dense_mask_logprobs(model, tokens, window, sinks):
    """transformers, handed a mask that is written out position by position."""
    mask = torch.full((len(tokens), len(tokens)), -torch.inf)
    for query in range(len(tokens)):
        mask[query, : min(sinks, query + 1)] = 0
        mask[query, max(query - window + 1, 0) : query + 1] = 0
    return model(torch.tensor([tokens]), attention_mask=mask[None, None]).logits[0].log_softmax(-1).numpy()


@pytest.mark.parametrize(("window", "sinks"), [(24, 4), (9, 37), (40, 0)])
async def test_a_stream_runs_to_ten_times_its_cache_and_matches_a_dense_mask(tmp_path, backend, window, sinks):
    oracle = save_tiny(tmp_path, "llama", num_hidden_layers=1 + (sinks == 4))
    prompt = np.random.default_rng(0).integers(200, size=330).tolist()
    config = {"attention_window": window, "sink_tokens": sinks, "kv_cache_tokens": 48}
    async with running_engine(backend(), tmp_path, **config) as engine:
        assert engine.limits.max_model_len == 512
        assert engine.limits.cache_groups[0].blocks * engine.limits.block_size <= 128
        output = await generate(
            engine, prompt, max_tokens=182 if sinks == 4 else 20, seed=0, logprobs=0, prompt_logprobs=True
        )
        assert (engine.scheduler.preemptions, engine.scheduler.cache.usage) == (0, 0)
    tokens = prompt + output.tokens
    expected = dense_mask_logprobs(oracle, tokens, window, sinks)[range(len(tokens) - 1), tokens[1:]]
    np.testing.assert_allclose(
        [entry.logprob for entry in [*output.prompt_logprobs, *output.logprobs]], expected, atol=5e-4
    )


async def test_a_sliding_models_own_window_bounds_its_cache(tmp_path):
    save_tiny(tmp_path, "mistral", **FAMILIES["mistral"])
    outputs = []
    for tokens in (40, 1024):
        async with running_engine(cpu(), tmp_path, kv_cache_tokens=tokens) as engine:
            outputs.append(await generate(engine, range(100), max_tokens=400, seed=0, logprobs=1))
    assert outputs[0] == outputs[1]


@pytest.mark.parametrize(
    ("config", "problem"),
    [
        (
            {"attention_window": 100, "sink_tokens": 4, "kv_cache_tokens": 64},
            "64 tokens cannot hold a window of 100 and 4 sink",
        ),
        ({"sink_tokens": 4}, "needs --attention-window"),
        ({"gpu_weights_percent": 0.5}, "the cpu backend has no device memory"),
    ],
)
async def test_what_cannot_hold_is_refused_at_start_up(tmp_path, config, problem):
    save_tiny(tmp_path, "llama")
    with pytest.raises(StartupError, match=problem):
        async with running_engine(cpu(), tmp_path, **config):
            pass


@pytest.mark.parametrize("kind", [torch_on_cpu, PaddleBackend])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gemma4_text", "deepseek_v3", "nemotron_h"])
async def test_streamed_weights_give_the_same_logits(tmp_path, kind, family):
    save_tiny(tmp_path, family, **{**FAMILIES[family], "num_hidden_layers": 5})
    outputs = []
    for share in (1.0, 0.75, 0.0):
        async with running_engine(kind(), tmp_path, gpu_weights_percent=share) as engine:
            outputs.append(await generate(engine, range(30), max_tokens=5, seed=0, logprobs=20, prompt_logprobs=True))
    assert outputs[0] == outputs[1] == outputs[2]


async def test_only_the_running_layer_and_the_next_are_on_the_device(tmp_path, monkeypatch):
    save_tiny(tmp_path, "llama", num_hidden_layers=8)
    fetch, fetched, most = TorchMover.fetch, [], []

    def watched(self, pinned):
        copies = fetch(self, pinned)()
        fetched.append(weakref.ref(copies[0]))
        most.append(sum(reference() is not None for reference in fetched))
        return lambda: copies

    monkeypatch.setattr(TorchMover, "fetch", watched)
    async with running_engine(torch_on_cpu(), tmp_path, gpu_weights_percent=0.25) as engine:
        await generate(engine, [1], max_tokens=3)
    assert (len(fetched), max(most)) == (3 * 6 + 1, 2)


async def test_closing_frees_streamed_weights_with_no_garbage_collection(tmp_path, monkeypatch):
    save_tiny(tmp_path, "llama")
    pin, pinned = TorchMover.pin, []

    def watched(self, weight):
        pinned.append(weakref.ref(tensor := pin(self, weight)))
        return tensor

    monkeypatch.setattr(TorchMover, "pin", watched)
    gc.disable()
    try:
        async with running_engine(torch_on_cpu(), tmp_path, gpu_weights_percent=0) as engine:
            await generate(engine, [1], max_tokens=2)
            assert pinned
        await until(lambda: all(reference() is None for reference in pinned))
    finally:
        gc.enable()
