"""A program generates through `Model`, with no HTTP."""

import asyncio
import json
import subprocess
import sys

import pytest

from slotserve.backends import BackendError, CacheGroup, StartupError
from slotserve.sampling import InvalidParameterError
from slotserve.server import Model, ModelSettings
from slotserve.server.engine import StoppedError
from slotserve.server.metrics import Metrics
from tests.support.http import CHAT, COMPLETIONS, HI, serving, until
from tests.support.plain import save_plain_adapter
from tests.support.scripted import Scripted

SMALL = {"threads": 1, "kv_cache_tokens": 256, "max_model_len": 256}

PROGRAM = """
import asyncio, json, socket, sys
from slotserve.server import Model, ModelSettings

socket.socket.bind = socket.socket.listen = None

async def main():
    async with Model(ModelSettings(model=sys.argv[1], backend="cpu", threads=1, kv_cache_tokens=1024)) as model:
        reply = await model.generate("Hi", max_tokens=32, seed=1, ignore_eos=True)
        async with model.stream("Hi", max_tokens=32, seed=1, ignore_eos=True) as deltas:
            pieces = [delta.text async for delta in deltas]
    http = [name for name in sys.modules if name.startswith(("aiohttp", "slotserve.server.api"))]
    print(json.dumps([reply.text, reply.usage.completion_tokens, pieces, http]))

asyncio.run(main())
"""


def on_cpu(folder, **settings):
    return Model(ModelSettings(model=str(folder), backend="cpu", **SMALL, **settings))


def scripted(folder, backend=None, metrics=None, **settings):
    backend = backend or Scripted(folder, "a")
    return Model(ModelSettings(model=str(folder), **settings), backend=backend, metrics=metrics)


def test_a_program_generates_without_importing_http_or_listening(plain_model):
    done = subprocess.run([sys.executable, "-c", PROGRAM, plain_model], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    text, tokens, pieces, http = json.loads(done.stdout)
    assert (tokens, http) == (32, [])
    assert len(pieces) > 1
    assert "".join(pieces) == text


@pytest.mark.parametrize(
    ("prompt", "fields"),
    [
        ("Hi", {}),
        (["Hi", "there"], {"n": 2, "echo": True, "logit_bias": {300: 5}, "stop": ("e", "q")}),
        ([300, 301], {"n": 2, "use_beam_search": True, "max_tokens": 4}),
        (HI, {"max_completion_tokens": 9, "top_k": 5}),
        (HI, {"guided_regex": "[ab]{5}"}),
    ],
)
async def test_it_answers_as_the_routes_do(plain_model, prompt, fields):
    path, name = (CHAT, "messages") if prompt is HI else (COMPLETIONS, "prompt")
    async with serving(plain_model, **SMALL) as api:
        expected = await api.post(path, **{name: prompt}, seed=3, **fields)
    async with on_cpu(plain_model) as model:
        reply = await model.generate(prompt, seed=3, **fields)
    assert [(choice.text, choice.finish_reason) for choice in reply.choices] == [
        (choice["message"]["content"] if prompt is HI else choice["text"], choice["finish_reason"])
        for choice in expected["choices"]
    ]
    assert reply.usage.completion_tokens == expected["usage"]["completion_tokens"]


async def test_it_refuses_what_the_routes_refuse_in_the_same_words(plain_model):
    wrong = [
        {"max_tokens": "8"},
        {"max_tokens": 1.5},
        {"max_tokens": True},
        {"max_tokens": 10**6},
        {"temperature": -1},
        {"n": 0},
        {"stop": ["a"] * 65},
        {"logit_bias": {"a": 1}},
        {"stop_token_ids": [10**6]},
        {"best_of": 2},
        {"guided_regex": "("},
        {"prompt": ""},
        {"prompt": None},
        {"prompt": ["a", 1]},
    ]
    async with serving(plain_model, Scripted(plain_model, "a")) as api, scripted(plain_model) as model:
        for fields in wrong:
            body = {"prompt": "Hi", **fields}
            expected = await api.error(COMPLETIONS, **body)
            with pytest.raises(InvalidParameterError) as caught:
                await model.generate(**body)
            assert (caught.value.param, str(caught.value)) == (expected["param"], expected["message"])


@pytest.mark.parametrize(
    ("prompt", "fields", "param"),
    [
        ("Hi", {"max_token": 8}, "max_token"),
        ("Hi", {"stream": True}, "stream"),
        ("Hi", {"tools": []}, "tools"),
        (HI, {"messages": HI}, "messages"),
        ([{"role": "nobody"}], {}, "messages"),
        ("Hi", {"temperature": float("nan")}, "temperature"),
        ("Hi", {"stop": object()}, "stop"),
        ("\ud800", {}, "prompt"),
    ],
)
async def test_it_names_a_programs_mistake(plain_model, prompt, fields, param):
    async with scripted(plain_model) as model:
        with pytest.raises(InvalidParameterError) as caught:
            await model.generate(prompt, **fields)
    assert caught.value.param == param


async def test_an_adapter_is_used_by_name_and_an_unknown_name_is_refused(plain_model, tmp_path):
    adapter = save_plain_adapter(tmp_path / "adapter", plain_model)
    async with on_cpu(plain_model, lora_modules=[f"tuned={adapter}"], served_model_name="base") as model:
        replies = [await model.generate("Hi", model=name, seed=0, logprobs=0) for name in (None, "base", "tuned")]
        with pytest.raises(LookupError, match="'tunde' does not exist"):
            await model.generate("Hi", model="tunde")
    unnamed, base, tuned = (list(reply.choices[0].scored) for reply in replies)
    assert unnamed == base != tuned


async def test_leaving_a_stream_aborts_it(plain_model):
    async with scripted(plain_model, Scripted(plain_model, "a", delay=0.01)) as model:
        async with model.stream("Hi", max_tokens=8000) as deltas:
            assert (await anext(deltas)).text.startswith("a")
            assert model.engine.scheduler.running
        await until(lambda: not model.engine.scheduler.running)


@pytest.mark.parametrize("share", [False, True])
async def test_two_models_keep_their_own_replies_and_metrics(plain_model, share):
    metrics = Metrics() if share else None
    groups = (CacheGroup(100, window=16), CacheGroup(600))
    one = scripted(plain_model, Scripted(plain_model, "a"), metrics, served_model_name="one")
    two = scripted(plain_model, Scripted(plain_model, "b", cache_groups=groups), metrics, served_model_name="two")
    async with one:
        async with two:
            replies = await asyncio.gather(one.generate("Hi", max_tokens=3), two.generate("Hi", max_tokens=5))
        replies.append(await one.generate("Hi", max_tokens=1))
    assert [reply.text for reply in replies] == ["aaa", "bbbbb", "a"]
    for model, tokens, blocks in ((one, 4, 4096), (two, 5, 600)):
        read = model.metrics.registry.get_sample_value
        labels = {"model_name": model.name, "backend": "Scripted"}
        assert read("vllm:generation_tokens_total", labels) == read("slotserve:steps_total", labels) == tokens
        assert read("vllm:cache_config_info", {**labels, "block_size": "16", "num_gpu_blocks": str(blocks)}) == 1
        families = [family.name for family in model.metrics.registry.collect()]
        assert len(families) == len(set(families))


async def test_outside_its_scope_it_refuses_and_does_not_hang(plain_model):
    model = scripted(plain_model, Scripted(plain_model, "a", delay=0.01))
    with pytest.raises(StoppedError, match="not loaded"):
        await model.generate("Hi")
    async with model:
        running = asyncio.create_task(model.generate("Hi", max_tokens=8000))
        await until(lambda: model.engine.scheduler.running)
        compiling = asyncio.create_task(model.generate("Hi", guided_regex="a{8000}", max_tokens=8000))
        await until(lambda: model._grammars._quick_trials._process)
    for request in (running, compiling, model.generate("Hi")):
        with pytest.raises(StoppedError):
            await asyncio.wait_for(request, 20)
    await model.wait()
    with pytest.raises(RuntimeError, match="only once"):
        await model.__aenter__()


class Breaking(Scripted):
    fails_to_load = False
    closed = 0

    async def load(self, config):
        if self.fails_to_load:
            raise StartupError("no device")
        return self.limits

    async def step(self, batch, slots):
        raise BackendError("the device fell off")

    async def close(self):
        self.closed += 1


async def test_a_backends_failure_reaches_requests_and_wait(plain_model):
    backend = Breaking(plain_model, "a")
    async with scripted(plain_model, backend) as model:
        for _ in range(2):
            with pytest.raises(StoppedError, match="fell off"):
                await model.generate("Hi")
        with pytest.raises(BackendError, match="fell off"):
            await model.wait()
    assert backend.closed == 1


async def test_a_failed_load_closes_the_backend(plain_model):
    backend = Breaking(plain_model, "a")
    backend.fails_to_load = True
    with pytest.raises(StartupError, match="no device"):
        await scripted(plain_model, backend).__aenter__()
    assert backend.closed == 1
