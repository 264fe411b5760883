"""The settings that vLLM's command lines bring with them do what they say."""

import json
import shutil

import pytest

from slotserve.backends import Capability, StartupError, registry
from slotserve.backends.cpu import CpuBackend
from slotserve.backends.interface import GENERATION
from slotserve.backends.machine import host
from slotserve.server import Model, ModelSettings
from slotserve.server.service import loading
from tests.support.http import CHAT, HI, serving
from tests.support.scripted import Scripted


def model_of(folder, backend=None, **settings):
    return Model(ModelSettings(model=folder, backend="cpu", threads=1, **settings), backend=backend)


async def test_without_prefix_caching_nothing_is_found_and_the_answers_are_the_same(plain_model):
    seen = {}
    for caching in (True, False):
        async with model_of(plain_model, enable_prefix_caching=caching) as model:
            for _ in range(2):
                reply = await model.generate([20] * 70, max_tokens=4, n=2, seed=1)
        seen[caching] = (reply.usage.cached_tokens >= 64, reply.text)
    assert seen == {True: (True, reply.text), False: (False, reply.text)}
    assert reply.usage.cached_tokens == 0


async def test_a_servers_seed_repeats_its_run_and_gives_way_to_a_requests(plain_model):
    runs = []
    for seed in (5, 5, 6):
        async with model_of(plain_model, seed=seed) as model:
            fields = [{}, {}, {"seed": 1}]
            runs.append([(await model.generate("a", max_tokens=16, ignore_eos=True, **one)).text for one in fields])
    first, again, other = runs
    assert first == again
    assert len({first[0], first[1], other[0]}) == 3
    assert first[2] == other[2]


async def test_the_templates_default_variables_give_way_to_a_requests(plain_model, tmp_path):
    template = tmp_path / "chat.jinja"
    template.write_text("{{ messages[0].content }} {{ a }} {{ b }}")
    backend = Scripted(plain_model, "a")
    settings = {"chat_template": template, "default_chat_template_kwargs": {"a": "one", "b": "two"}}
    async with serving(plain_model, backend, **settings) as api:
        await api.post(CHAT, messages=HI, max_tokens=1, chat_template_kwargs={"b": "mine"})
        await api.post("/v1/messages", model="", messages=HI, max_tokens=1)
    assert backend.prompts == ["Hi one mine", "Hi one two"]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"override_generation_config": {"top_k": 3}}, (0.5, 3)),
        ({"generation_config": "vllm", "override_generation_config": '{"top_k": 3}'}, (1, 3)),
    ],
)
async def test_the_models_sampling_defaults_can_be_overridden_or_dropped(plain_model, tmp_path, settings, expected):
    folder = shutil.copytree(plain_model, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 0.5, "top_k": 9}))
    backend = Scripted(plain_model, "a")
    async with model_of(folder, backend, **settings) as model:
        await model.generate("a", max_tokens=1)
    assert (backend.rows[0].temperature, backend.rows[0].top_k) == expected


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        (
            {"default_chat_template_kwargs": {"messages": []}},
            "--default-chat-template-kwargs: .* cannot set 'messages'",
        ),
        ({"override_generation_config": {"max_new_tokens": 5}}, "leave out max_new_tokens"),
        ({"override_generation_config": {"top_k": 1.5}}, "top_k must be a whole number"),
        ({"override_generation_config": {"top_p": 2}}, "--override-generation-config: top_p"),
        ({"enable_prefix_caching": False}, "does not support --no-enable-prefix-caching"),
        ({"seed": 0}, "does not support --seed"),
        ({"gpu_memory_utilization": 0.5}, "does not support --gpu-memory-utilization"),
    ],
)
async def test_what_cannot_be_honoured_stops_start_up(plain_model, settings, problem):
    backend = Scripted(plain_model, "a", capabilities=GENERATION - {Capability.CACHE_SALT, Capability.SEED})
    with pytest.raises(StartupError, match=problem):
        await model_of(plain_model, backend, **settings).__aenter__()


async def test_memory_utilization_counts_the_weights_and_leaves_the_rest_free(plain_model, monkeypatch):
    """The host has 64 MiB free until the weights, which take 16, have been read."""
    free = [64 * 2**20]
    monkeypatch.setattr(host, "free_memory", lambda: free[0])
    read_weights = CpuBackend.load_runner

    def load_runner(*arguments):
        runner = read_weights(*arguments)
        free[0] = 48 * 2**20
        return runner

    monkeypatch.setattr(CpuBackend, "load_runner", load_runner)
    backend = CpuBackend()
    async with model_of(plain_model, backend, gpu_memory_utilization=0.5, max_num_seqs=1024) as model:
        (group,) = model.engine.limits.cache_groups
        (block_bytes,) = backend.loaded.runners[0].model.block_bytes
    assert group.blocks == 16 * 2**20 // block_bytes

    free[0] = 64 * 2**20
    with pytest.raises(StartupError, match="raise --gpu-memory-utilization"):
        await model_of(plain_model, gpu_memory_utilization=0.2).__aenter__()


def options_of(backend, **settings):
    return loading.create_backend(ModelSettings(model="m", backend=backend, **settings))[1].options


@pytest.fixture
def any_backend(monkeypatch):
    plugins = {name: entry.load() for name, entry in registry._entries().items()}
    monkeypatch.setattr(registry, "choose", lambda name: (name, plugins[name]))


@pytest.mark.usefixtures("any_backend")
def test_the_caches_precision_and_eager_mode_reach_each_backends_own_option():
    assert options_of("cpu", kv_cache_dtype="float16", enforce_eager=True).kv_dtype == "float16"
    assert options_of("torch", kv_cache_dtype="fp8").kv_dtype == "fp8"
    assert options_of("torch", kv_cache_dtype="bfloat16", dtype="bfloat16").kv_dtype == "auto"
    assert options_of("torch", enforce_eager=True).cuda_graphs is False
    assert options_of("paddle", enforce_eager=True).cuda_graphs is False
    assert options_of("ascend", enforce_eager=True).graphs is False


@pytest.mark.usefixtures("any_backend")
@pytest.mark.parametrize(
    ("backend", "settings", "problem"),
    [
        ("cpu", {"kv_cache_dtype": "fp8"}, "use float32 or float16"),
        ("paddle", {"kv_cache_dtype": "fp8"}, "use auto"),
        ("torch", {"kv_cache_dtype": "bfloat16"}, "use auto or fp8"),
        ("torch", {"enforce_eager": True, "backend_option": "cuda-graphs=true"}, "sets the option cuda_graphs"),
        ("trtllm", {"enforce_eager": True}, "does not support --enforce-eager"),
    ],
)
def test_a_backend_without_the_option_refuses(backend, settings, problem):
    with pytest.raises(StartupError, match=problem):
        options_of(backend, **settings)
