"""The server refuses the settings that a backend does not list, so a plugin need not check them itself."""

import asyncio
from dataclasses import dataclass

import pytest

from slotserve.backends import Backend, LoadConfig, Probe, StartupError, registry
from slotserve.server import Model, ModelSettings, Server, ServeSettings
from slotserve.server.contract import command, verify_backend
from slotserve.server.service import loading
from slotserve.server.settings import VerifySettings


class LoadedError(Exception):
    """Carries the config that reached the backend."""


class Released(Backend):
    """It lists nothing, and checks nothing."""

    @classmethod
    def probe(cls):
        return Probe(True, "")

    async def load(self, config):
        raise LoadedError(config)

    async def step(self, batch, slots):
        return []


class Listing(Released):
    honours = frozenset({"dtype", "max_num_seqs"})


async def serve(**settings):
    await Server(ServeSettings(port=0, **settings)).__aenter__()


async def embed_in_a_program(**settings):
    await Model(ModelSettings(**settings)).__aenter__()


async def verify(**settings):
    await command.run(VerifySettings(**settings))


async def follow(**settings):
    chosen = ModelSettings(**settings)
    raise LoadedError(await asyncio.to_thread(loading.follower_config, chosen, *loading.create_backend(chosen)))


@pytest.fixture(params=[serve, embed_in_a_program, verify, follow])
def start(request, monkeypatch):
    plugins = {"released": Released, "listing": Listing}
    monkeypatch.setattr(registry, "choose", lambda name: (name, plugins[name]))
    return request.param


@pytest.fixture
def no_look_ups(monkeypatch):
    monkeypatch.setattr(loading, "find", lambda name, *_: pytest.fail(f"{name} was looked up"))


@pytest.mark.usefixtures("no_look_ups")
@pytest.mark.parametrize(
    ("setting", "flag"),
    [
        ({"threads": 2}, "--threads"),
        ({"quantization": "int8"}, "--quantization"),
        ({"gpu_weights_percent": 0}, "--gpu-weights-percent"),
        ({"speculative": "draft:some/draft"}, "--speculative"),
        ({"lora_modules": ["a=some/adapter"]}, "--lora-modules"),
        ({"lora_dir": "."}, "--lora-dir"),
        ({"enable_expert_parallel": True}, "--enable-expert-parallel"),
    ],
)
async def test_an_unlisted_setting_is_refused_by_its_flag_before_anything_is_fetched(start, setting, flag):
    with pytest.raises(StartupError, match=f"^the listing backend does not support {flag}$"):
        await start(model="some/model", backend="listing", dtype="float16", **setting)


async def test_listed_settings_reach_the_backend(start, plain_model):
    with pytest.raises(LoadedError) as caught:
        await start(model=plain_model, backend="listing", dtype="float16", max_num_seqs=3, speculative="off")
    assert caught.value.args == (LoadConfig(model=plain_model, dtype="float16", max_num_seqs=3),)


async def test_a_released_plugin_still_gets_every_released_setting(start, plain_model, tmp_path):
    counts = "threads max_num_seqs max_num_batched_tokens max_model_len kv_cache_tokens attention_window sink_tokens"
    same_names = dict.fromkeys([*counts.split(), "tensor_parallel_size", "pipeline_parallel_size"], 2)
    same_names |= {"dtype": "float16", "task": "embed", "quantization": "int8", "gpu_weights_percent": 0.5}
    others = {"speculative": f"medusa:{tmp_path}", "lora_modules": [f"a={tmp_path}"], "lora_dir": tmp_path}
    with pytest.raises(LoadedError) as caught:
        await start(model=plain_model, backend="released", enable_expert_parallel=True, **same_names, **others)
    (config,) = caught.value.args
    assert {name: getattr(config, name) for name in same_names} == same_names
    assert (config.speculation.kind, config.speculation.path, config.adapters) == ("medusa", tmp_path, {"a": tmp_path})
    assert config.dynamic_adapters
    assert config.expert_parallel


@pytest.mark.parametrize("plugin", ["released", "listing"])
async def test_a_setting_that_is_added_later_is_refused_once_it_is_set(start, plugin, plain_model, monkeypatch):
    @dataclass(frozen=True, kw_only=True)
    class Later(LoadConfig):
        kv_cache_dtype: str = "auto"

    monkeypatch.setattr(loading, "LoadConfig", Later)
    with pytest.raises(LoadedError):
        await start(model=plain_model, backend=plugin)
    monkeypatch.setattr(loading, "LoadConfig", lambda **settings: Later(**settings, kv_cache_dtype="fp8"))
    with pytest.raises(StartupError, match=f"the {plugin} backend does not support --kv-cache-dtype"):
        await start(model=plain_model, backend=plugin)


async def test_a_programs_own_calls_are_held_to_the_list_too(plain_model):
    with pytest.raises(StartupError, match="the Listing backend does not support --threads"):
        await verify_backend(Listing(), LoadConfig(model=plain_model, threads=2))
    with pytest.raises(StartupError, match="the Listing backend does not support logits processors"):
        await Model(ModelSettings(model=plain_model), backend=Listing(), logits_processors=[print]).__aenter__()
