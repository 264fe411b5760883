"""The relay, the real router and real workers, with a key."""

import asyncio
import itertools
import random
import signal
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.deploy.fleet import (
    AUTHORIZED,
    KEY,
    authorized,
    background,
    get,
    samples,
    shipped_router,
    worker_process,
)
from tests.server.relay.test_resuming import BASES, FORMAT, SCHEMA, TOOLS, without_cached
from tests.support.http import CHAT, COMPLETIONS, HI, connect, serving, until
from tests.support.plain import save_plain
from tests.support.ports import free_port
from tests.support.processes import COMMAND
from tests.support.streams import GENERATING, MESSAGES, RESPONSES, events_of, folded, folded_reply

DYING = (sys.executable, Path(__file__).with_name("dying_worker.py"))
STRUCTURED = {
    CHAT: {"response_format": FORMAT},
    COMPLETIONS: {"structured_outputs": {"json": SCHEMA}},
    RESPONSES: {"text": {"format": {"type": "json_schema", "name": "trip", "schema": SCHEMA}}},
    MESSAGES: {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
}


class Fleet(ExitStack):
    def __init__(self, model):
        super().__init__()
        self.model, self.workers = model, []

    def open(self, *backends, **how):
        self.workers = [self.started(backend, free_port(), **how) for backend in backends]
        router = self.enter_context(shipped_router(self.workers))
        flags = ("--port", 0, "--api-key", KEY, "--retry-timeout", 110)  # a framework can be slow to import
        self.relay = self.enter_context(background(*COMMAND, "relay", router.url, *flags))
        self.relay.url = self.relay.wait_for_log(r"ready: .* at (\S+)/v1")[1]

    def started(self, backend, port, **how):
        return self.enter_context(worker_process(self.model, backend, port, **how))

    @property
    def breaks(self):
        retries = [one for one in samples(self.relay.url) if one.name == "slotserve:relay_retries_total"]
        return sum(one.value for one in retries if one.labels["cause"] == "broken")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_plain(tmp_path_factory.mktemp("relayed"), max_position_embeddings=8192)


@contextmanager
def fleet_of(model, *backends, **how):
    with Fleet(model) as fleet:
        fleet.open(*backends, **how)
        yield fleet


def running(worker):
    return sum(one.value for one in samples(worker.url) if one.name == "vllm:num_requests_running")


def requests():
    """Seeded, tool-calling and structured ones, on each route. Their prompts differ, so they spread over workers."""
    for number, path in enumerate(GENERATING):
        kinds = [{}, {"stream": False, "stream_options": None}, STRUCTURED[path]]
        if path in TOOLS:
            kinds.append({"tools": TOOLS[path], "tool_choice": {"type": "any"} if path == MESSAGES else "required"})
        for kind, fields in enumerate(kinds):
            text = f"{kind}{number} " * 20
            asked = {COMPLETIONS: {"prompt": text}, RESPONSES: {"input": text}}
            body = {**BASES[path], **asked.get(path, {"messages": [{"role": "user", "content": text}]})}
            length = {"max_output_tokens" if path == RESPONSES else "max_tokens": 150}
            yield path, {**body, **length, "stream": True, "seed": kind, **fields}


async def test_no_client_notices_killed_workers(model):
    await kill_under_load(model, 4)


async def kill_under_load(model, times):
    with fleet_of(model, "cpu", "cpu", "cpu") as fleet:
        async with authorized(fleet.workers[0].url) as direct:
            cases = [(*one, without_cached(await folded_reply(direct.session, *one))) for one in requests()]
        draws, answered, is_killing = random.Random(0), 0, True

        async def client(api, turns):
            nonlocal answered
            while is_killing:
                (path, body, expected), is_seeded = next(turns)
                reply = await folded_reply(api.session, path, body if is_seeded else {**body, "seed": None})
                assert without_cached(reply) == expected or not is_seeded
                answered += 1

        async with authorized(fleet.relay.url) as api:
            turns = itertools.cycle(itertools.product(cases, (True, False)))
            clients = asyncio.gather(*(client(api, turns) for _ in range(4)))
            kills = 0
            # A kill breaks no stream if its request has just ended or is not streamed, so more may be needed.
            while (kills < times or fleet.breaks < times / 4) and not clients.done():
                assert kills < times + 20, "the kills break no streams"
                ready = [worker for worker in fleet.workers if "ready: " in worker.log]
                victim = draws.choice(ready)
                if len(ready) > 1 and await asyncio.to_thread(running, victim):
                    victim.process.kill()
                    victim.process.wait()
                    kills += 1
                    restarted = await asyncio.to_thread(fleet.started, "cpu", victim.url.rpartition(":")[2])
                    fleet.workers[fleet.workers.index(victim)] = restarted
                await asyncio.sleep(draws.uniform(0, 0.1))
            await until(lambda: answered >= 2 * len(cases) or clients.done(), seconds=120)
            is_killing = False
            await clients


@pytest.mark.parametrize(("backend", "how"), [("torch", signal.SIGKILL), ("paddle", signal.SIGTERM)])
async def test_a_stream_begun_on_cpu_ends_with_the_same_text_on_another_backend(model, tmp_path, backend, how):
    """The second worker takes the first's address, once that has stopped."""
    body = {"messages": HI, "stream": True, "seed": 3, "frequency_penalty": 0.5, "max_tokens": 200, "ignore_eos": True}
    async with serving(model, served_model_name="tiny", dtype="float32", kv_cache_tokens=8192) as undisturbed:
        expected = await folded_reply(undisturbed.session, CHAT, body)
    begun = tmp_path / "begun"
    with fleet_of(model, "cpu", command=DYING, env={"SIGNAL": int(how), "BEGUN": begun}) as fleet:
        (first,) = fleet.workers
        async with authorized(fleet.relay.url) as api, api.session.post(CHAT, json=body) as response:
            text = await response.content.readuntil(b"slotserve-cpu")
            begun.touch()
            assert await asyncio.to_thread(first.process.wait, 60) == (0 if how == signal.SIGTERM else -how)
            await asyncio.to_thread(fleet.started, backend, first.url.rpartition(":")[2])
            text += await response.read()
        assert text.index(b"slotserve-cpu") < text.index(f"slotserve-{backend}".encode())
        assert folded(CHAT, events_of(text.decode())) == expected
        assert ("handed_over=True" in first.log) == (how == signal.SIGTERM)


@pytest.fixture(scope="module")
def pair(model):
    with fleet_of(model, "cpu", "cpu") as fleet:
        yield fleet


async def test_fields_that_the_router_drops_reach_the_worker(pair):
    strict = [{"type": "function", "function": {"name": "f", "parameters": {"not": {}}, "strict": True}}]
    options = {"include_usage": True, "continuous_usage_stats": True}
    async with authorized(pair.relay.url) as api:
        assert (await api.error(CHAT, messages=HI, tools=strict, max_tokens=1))["param"] == "tools"
        chunks = await api.stream(COMPLETIONS, prompt="a", max_tokens=3, stream_options=options)
        assert all(chunk["usage"] for chunk in chunks)


async def test_the_router_can_render_a_response_to_find_its_prefix(pair):
    async with authorized(pair.relay.url) as api:
        body = {"input": "so it begins " * 200, "max_output_tokens": 1}
        await api.post(RESPONSES, **body)
        reply = await api.post(RESPONSES, **body)
    async with authorized(pair.workers[1].url) as direct:
        assert len((await direct.post(f"{RESPONSES}/render", **body))["token_ids"]) == reply["usage"]["input_tokens"]
    assert reply["usage"]["input_tokens_details"]["cached_tokens"]
    rendered = [one for one in samples(pair.workers[0].url) if one.labels.get("route") == "/v1/responses/render"]
    assert {one.labels["status"] for one in rendered} == {"200"}


async def test_every_route_works_with_either_header_and_none_without(pair):
    custom = {"tools": [{"type": "custom", "custom": {"name": "run"}}], "messages": HI, "max_tokens": 2}
    calls = [(path, {**BASES[path], "stream_options": None, "seed": 1}) for path in GENERATING]
    calls += [(CHAT, {**custom, "seed": 1}), ("/v1/messages/count_tokens", {"messages": HI})]
    calls += [("/tokenize", {"prompt": "a b"}), ("/detokenize", {"tokens": [70]})]
    async with authorized(pair.workers[0].url) as direct, connect(pair.relay.url) as api:
        for path, body in calls:
            await api.post(path, status=401, **body)
        for headers in (AUTHORIZED, {"X-Api-Key": KEY}):
            api.session.headers.clear()
            api.session.headers.update(headers)
            for call in calls:
                replies = [without_cached(await folded_reply(one.session, *call)) for one in (api, direct)]
                assert replies[0] == replies[1]
            for path in ("/v1/models", "/v1/models/tiny"):
                assert get(pair.relay.url + path, headers) in [get(one.url + path, headers) for one in pair.workers]
        # This model has none of these tasks, and only a worker that took the key and every field would say so.
        for path, body in (("/v1/embeddings", {"input": "a"}), ("/v1/rerank", {"query": "a", "documents": ["b"]})):
            for fields in ({}, {"truncate_prompt_tokens": "many"}):
                assert await api.error(path, **body, **fields) == await direct.error(path, **body, **fields)
    assert get(f"{pair.relay.url}/workers", AUTHORIZED)[0] == 404
