"""Several models behind one port."""

import asyncio
import json
import re
from contextlib import asynccontextmanager

import pytest

from slotserve.backends import BackendError, StartupError
from slotserve.backends.cpu.ops import KernelOps
from slotserve.server import ModelSettings, Server, ServeSettings
from slotserve.server.flags import FlagError, read_models, read_settings
from tests.support.http import COMPLETIONS, connect, serving, until
from tests.support.plain import save_plain, save_plain_adapter

FREE = 16 * 2**20
SAMPLED = {"prompt": "Hi", "max_tokens": 24, "seed": 1, "logprobs": 1, "ignore_eos": True}


@asynccontextmanager
async def together(first, *more):
    common = {"backend": "cpu", "threads": 2}
    more_models = [ModelSettings(**common | one) for one in more]
    async with (
        Server(ServeSettings(port=0, **common | first), more_models=more_models) as server,
        connect(server.url, server) as api,
    ):
        yield api


def named(name, folder, **settings):
    return {"model": folder, "served_model_name": name, **settings}


async def test_model_chooses_and_each_answers_as_it_does_alone(plain_model, tmp_path):
    other = save_plain(tmp_path / "other", seed=1)
    save_plain_adapter(tmp_path / "tuned", other)
    alone = {}
    for name, folder in (("a", plain_model), ("b", other)):
        async with serving(folder, threads=1) as api:
            alone[name] = (await api.post(COMPLETIONS, **SAMPLED))["choices"]
    assert alone["a"] != alone["b"]

    embedder = named("vectors", plain_model, task="embed")
    async with together(named("a", plain_model), named(["b", "bee"], other, lora_dir=tmp_path), embedder) as api:
        replies = await asyncio.gather(*(api.post(COMPLETIONS, model=name, **SAMPLED) for name in "ababb"))
        assert [reply["choices"] for reply in replies] == [alone[name] for name in "ababb"]
        assert (await api.post(COMPLETIONS, **SAMPLED))["model"] == "a"
        await api.post("/v1/embeddings", model="vectors", input="Hi")
        assert "'a', 'b', 'vectors'" in (await api.error(COMPLETIONS, status=404, model="c", prompt="Hi"))["message"]

        load, adapter = "/v1/load_lora_adapter", {"lora_path": str(tmp_path / "tuned")}
        assert (await api.error(load, lora_name="vectors", **adapter))["param"] == "lora_name"
        assert (await api.error(load, lora_name="tuned", model="a", **adapter))["param"] == "model"
        assert (await api.session.post(load, json={"lora_name": "tuned", **adapter})).status == 200
        cards = (await (await api.session.get("/v1/models")).json())["data"]
        listed = [(card["id"], card["parent"]) for card in cards]
        assert listed == [("a", None), ("b", None), ("bee", None), ("tuned", "b"), ("vectors", None)]

        metrics = await (await api.session.get("/metrics")).text()
        made = re.findall(r'vllm:generation_tokens_total{backend="cpu",model_name="([ab])"} (\d+)', metrics)
        assert dict(made) == {"a": "72", "b": "72"}
        backends = [model._backend.inner for model in api.server.state.group.models]
        assert len({backend.loaded.runners[0].model.ops.library for backend in backends}) == 1

        async def fail(*_):
            raise BackendError("the device is gone")

        assert (await api.session.get("/health")).status == 200
        backends[1].step = fail
        await api.session.post(COMPLETIONS, json={"model": "b", "prompt": "Hi"})
        await until(lambda: api.server.state.failure)
        health = await api.session.get("/health")
        assert (health.status, (await health.json())["error"]["message"][:3]) == (503, "b: ")
        await api.server.state.group.wait()


async def test_a_request_with_no_model_goes_to_the_first_of_its_kind(plain_model, tmp_path):
    pooled = save_plain(tmp_path / "pooled", max_position_embeddings=2048)
    modules = [{"path": "", "type": "Transformer"}, {"path": "pooling", "type": "Pooling"}]
    (pooled / "modules.json").write_text(json.dumps(modules))
    (pooled / "pooling").mkdir()
    (pooled / "pooling" / "config.json").write_text('{"pooling_mode": "mean"}')
    judge = save_plain(tmp_path / "judge", classifier_from_token=["n", "y"])
    async with together(
        named("vectors", pooled), named("chat", plain_model), named("j", judge, task="classify")
    ) as api:
        assert (await api.post(COMPLETIONS, prompt="Hi", max_tokens=1))["model"] == "chat"
        assert (await api.post("/v1/rerank", query="a", documents="b"))["model"] == "j"
        assert (await api.post("/classify", input="a"))["model"] == "j"
        reply = await api.post("/v1/embeddings", input=["Hi", "x" * 2000] * 6)
        assert (reply["model"], len(reply["data"])) == ("vectors", 12)
        limits = api.server.state.model.engine.limits  # whole prompts need no cache for each slot
        assert limits.cache_groups[0].blocks * limits.block_size < limits.max_num_seqs * limits.max_model_len / 4


async def test_the_caches_together_take_what_one_would(plain_model, monkeypatch):
    monkeypatch.setattr(KernelOps, "free_memory", lambda _: FREE)  # as ever, while the caches are unwritten

    async def tokens(*models):
        async with together(*(named(str(n), plain_model, **one) for n, one in enumerate(models))) as api:
            limits = [model.engine.limits for model in api.server.state.group.models]
        return [one.cache_groups[0].blocks * one.block_size for one in limits]

    (alone,) = await tokens({})
    budget = alone * (1 - 2 * (plain_model / "model.safetensors").stat().st_size / FREE)
    even = await tokens({}, {}, {})
    assert 0.98 * budget < sum(even) <= budget
    assert min(even) > 0.32 * budget
    first, small, fixed = await tokens({}, {"max_num_seqs": 1}, {"kv_cache_tokens": 1024})
    assert (small, fixed) == (1024, 1024)
    assert 0.98 * budget < first + small + fixed <= budget
    too_much = {"kv_cache_tokens": alone * 3 // 2}  # for two, though not for one
    with pytest.raises(StartupError, match=r"^0: a KV cache .* are free"):
        await tokens(too_much, too_much)


@pytest.mark.parametrize(
    ("second", "problem"),
    [
        ({"served_model_name": "a"}, "2 models or adapters are called 'a'"),
        ({"lora_modules": "a=folder"}, "called 'a'"),
        ({"threads": 1}, "share one --threads"),
        ({"tensor_parallel_size": 2}, "a server of its own"),
        ({"model": "/absent/folder"}, "^b: "),
    ],
)
async def test_models_that_cannot_go_together_are_refused(plain_model, second, problem):
    with pytest.raises(StartupError, match=problem):
        async with together(named("a", plain_model), named("b", plain_model) | second):
            pass


def test_an_entry_wins_over_what_is_set_for_all(tmp_path):
    (file := tmp_path / "c.yaml").write_text("max-queue: 5\nmodels:\n- model: a\n  max_num_seqs: 2\n- b\nport: 9\n")
    words = ["--config", str(file), "--max-num-seqs", "3"]
    found = [(one.model, one.max_num_seqs, one.max_queue, one.port) for one in read_models(ServeSettings, words, {})]
    assert found == [("a", 2, 5, 9), ("b", 3, 5, 9)]
    with pytest.raises(FlagError, match="takes one model"):
        read_settings(ServeSettings, words, {})


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("models: a", "line 1: models takes"),
        ("models: []", "line 1: models takes"),
        ("models: [a]\nmodels: [b]", "line 2 sets models again"),
        ("models: [[a]]", "an entry of models is"),
        ("models: [a, {dtype: float32}]", "entry 2 of models: needs `model"),
        ("models: [{model: a, port: 1}]", "entry 1 of models: port is not a model's"),
        ("models: [{model: a, dtyp: auto}]", "entry 1 of models: --dtyp: there is no such flag"),
        ("model: a\nmodels: [b]", "model cannot be set for all"),
    ],
)
def test_a_mistake_in_the_list_is_named(tmp_path, text, problem):
    (file := tmp_path / "c.yaml").write_text(text)
    with pytest.raises(FlagError, match=problem):
        read_models(ServeSettings, ["--config", str(file)], {})
