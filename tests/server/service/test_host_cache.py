"""--kv-offloading-size on real backends: what comes back from the host is what was computed."""

import random

import pytest

from slotserve.backends import StartupError
from slotserve.backends.machine import host
from slotserve.backends.trtllm import TrtllmBackend
from slotserve.server import Model, ModelSettings, Server, ServeSettings
from tests.support.engines import cpu
from tests.support.http import COMPLETIONS, serving
from tests.support.ledger import LedgerBackend
from tests.support.plain import save_plain_adapter

SMALL = {"kv_cache_tokens": 256, "max_model_len": 256, "max_num_seqs": 1, "threads": 1, "dtype": "float32"}
SAMPLED = {"max_tokens": 8, "seed": 1, "logprobs": 3, "ignore_eos": True}


def prompt_of(seed):
    return random.Random(seed).choices(range(10, 200), k=200)


async def evict(model):
    for seed in range(1, 1 + max(model.engine.limits.states, 2)):
        await model.generate(prompt_of(seed), max_tokens=1)


async def answer(model, /, **fields):
    reply = await model.generate(prompt_of(0), **SAMPLED, **fields)
    return reply.usage.cached_tokens, [(token.id, token.logprobs) for token in reply.choices[0].scored]


async def assert_comes_back_bit_for_bit(folder, **settings):
    """Both later answers take the same tokens from the cache, so on any backend they must be equal."""
    async with Model(ModelSettings(model=str(folder), kv_offloading_size=0.1, **SMALL | settings)) as model:
        first, from_device = await answer(model), await answer(model)
        await evict(model)
        assert await answer(model) == from_device
        assert model.host_cache.hit_tokens == from_device[0] == 192
        assert model.backend_name != "cpu" or first == (0, from_device[1])


@pytest.mark.parametrize(
    "settings",
    [
        {"backend": "cpu"},
        {"backend": "cpu", "kv_cache_dtype": "float16"},
        {"backend": "cpu", "attention_window": 40, "sink_tokens": 4},
        {"backend": "cpu", "speculative": "draft"},
        pytest.param({"backend": "torch", "dtype": "bfloat16", "async_scheduling": True}, marks=pytest.mark.slow),
        pytest.param({"backend": "paddle"}, marks=pytest.mark.slow),
    ],
)
async def test_an_evicted_prefix_comes_back_bit_for_bit(plain_model, settings):
    if "speculative" in settings:
        settings = settings | {"speculative": f"draft:{plain_model}"}
    await assert_comes_back_bit_for_bit(plain_model, **settings)


@pytest.mark.slow
async def test_so_does_a_recurrent_state(plain_model, tmp_path):
    from tests.support.checkpoints import FAMILIES, add_text_files, save_tiny

    save_tiny(tmp_path, "qwen3_next", **FAMILIES["qwen3_next"] | {"vocab_size": 1024})
    add_text_files(tmp_path, plain_model)
    await assert_comes_back_bit_for_bit(tmp_path, backend="cpu")


async def test_salts_and_adapters_keep_their_own_blocks(plain_model, tmp_path):
    tuned = f"tuned={save_plain_adapter(tmp_path, plain_model)}"
    settings = ModelSettings(model=str(plain_model), backend="cpu", kv_offloading_size=0.1, lora_modules=tuned, **SMALL)
    async with Model(settings) as model:
        kinds = [{}, {"model": "tuned"}, {"cache_salt": "a"}, {"cache_salt": "b"}]
        first = [await answer(model, **kind) for kind in kinds]
        assert [cached for cached, _ in first] == [0] * 4
        assert first[0] != first[1]
        assert [await answer(model, **kind) for kind in kinds] == [(192, tokens) for _, tokens in first]


@pytest.mark.parametrize("fields", [{"n": 2, "seed": 1}, {"n": 2, "use_beam_search": True}])
async def test_choices_and_beams_share_what_comes_back(plain_model, fields):
    settings = SMALL | {"max_num_seqs": 2, "kv_offloading_size": 0.1}
    async with Model(ModelSettings(model=str(plain_model), backend="cpu", **settings)) as model:
        first = await model.generate(prompt_of(0), max_tokens=8, **fields)
        await evict(model)
        again = await model.generate(prompt_of(0), max_tokens=8, **fields)
        assert [choice.text for choice in again.choices] == [choice.text for choice in first.choices]
        assert model.host_cache.hit_tokens == 192


async def test_the_metrics_show_it(plain_model):
    async with serving(plain_model, kv_offloading_size=0.5, **SMALL) as api:
        for seed in (0, 1, 2, 0):
            reply = await api.post(COMPLETIONS, prompt=prompt_of(seed), max_tokens=1)
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 192
        labels = {"model_name": str(plain_model), "backend": "cpu"}
        names = ("hit_tokens_total", "capacity_bytes", "failures_total", "bytes")
        registry = api.server.state.metrics.registry
        *exact, used = (registry.get_sample_value(f"slotserve:host_cache_{name}", labels) for name in names)
        assert exact == [192, 2**29, 0]
        assert used > 2 * 192 * 384  # a token takes 384 bytes


async def cache_tokens(folder, models, gib):
    common = {"model": str(folder), "backend": "cpu", "kv_offloading_size": gib}
    more = [ModelSettings(**common, served_model_name=str(number)) for number in range(1, models)]
    async with Server(ServeSettings(**common, port=0), more_models=more) as server:
        return sum(model.engine.limits.cache_groups[0].blocks * 32 for model in server.state.group.models)


@pytest.mark.parametrize("models", [1, 2])
async def test_on_the_cpu_its_memory_comes_off_the_top(plain_model, monkeypatch, models):
    monkeypatch.setattr(host, "free_memory", lambda: 2**26)
    without = await cache_tokens(plain_model, models, None)
    assert await cache_tokens(plain_model, models, 2**-5 / models) == pytest.approx(without / 2, rel=0.02)


@pytest.mark.parametrize(
    ("backend", "gib", "cause"),
    [(TrtllmBackend, 1, "does not support"), (LedgerBackend, 1, "does not support"), (cpu, 2**19, "the host has")],
)
async def test_what_cannot_be_had_is_refused_by_name(plain_model, backend, gib, cause):
    with pytest.raises(StartupError, match=f"{cause}.*--kv-offloading-size|--kv-offloading-size.*{cause}"):
        async with Model(ModelSettings(model=str(plain_model), kv_offloading_size=gib), backend=backend()):
            pass


async def test_a_tier_that_could_keep_nothing_is_refused(plain_model):
    with pytest.raises(ValueError, match="no-enable-prefix-caching"):
        ModelSettings(kv_offloading_size=1, enable_prefix_caching=False)
    with pytest.raises(StartupError, match="--kv-offloading-size is in GiB"):
        async with Model(ModelSettings(model=str(plain_model), backend="cpu", kv_offloading_size=1e-9)):
            pass
