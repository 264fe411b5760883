"""vllm-router before one worker each of cpu, torch and paddle."""

import asyncio
import json
import random
from collections import Counter
from contextlib import asynccontextmanager

import aiohttp
import pytest

from tests.deploy.fleet import AUTHORIZED, Fleet, authorized, get
from tests.support.checkpoints import add_text_files, save_tiny
from tests.support.http import CHAT, COMPLETIONS, HI, connect, until

ENDLESS = {"max_tokens": 16000, "ignore_eos": True}  # outlasts any test
RUNNING = "vllm:num_requests_running"
words = random.Random(0)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, real_model):
    folder = tmp_path_factory.mktemp("fleet")
    save_tiny(folder, "llama", vocab_size=49152, max_position_embeddings=16384, tie_word_embeddings=True)
    add_text_files(folder, real_model)
    with Fleet(folder) as fleet:
        fleet.open()
        yield fleet


@pytest.fixture
async def api(fleet):
    async with authorized(fleet.router.url) as api:
        yield api


def fresh_text(length=6):
    """Shares no prefix with any other."""
    return " ".join("".join(words.choices("abcdefghijklmnopqrstuvwxyz", k=4)) for _ in range(length))


def asking(path, text):
    return {"messages": [{"role": "system", "content": text}, *HI]} if path == CHAT else {"prompt": text}


def backend_of(reply):
    return reply["system_fingerprint"].removeprefix("slotserve-")


class Stream:
    """An endless stream, read in the background."""

    def __init__(self, api):
        self.backend, self.chunks = None, 0
        self.task = asyncio.create_task(self._read(api))

    async def _read(self, api):
        async with api.session.post(COMPLETIONS, json={"prompt": fresh_text(), "stream": True, **ENDLESS}) as response:
            assert response.status == 200, await response.text()
            async for line in response.content:
                if line.startswith(b"data: {"):
                    self.backend = backend_of(json.loads(line.removeprefix(b"data: ")))
                    self.chunks += 1


@asynccontextmanager
async def a_stream_on_each_worker(api):
    streams = []
    try:
        while {stream.backend for stream in streams} != set(Fleet.BACKENDS):
            assert len(streams) < 12, "some worker gets no requests"
            streams.append(Stream(api))
            await until(lambda: streams[-1].backend)
        yield streams
    finally:
        for stream in streams:
            stream.task.cancel()
        await asyncio.gather(*(stream.task for stream in streams), return_exceptions=True)


@asynccontextmanager
async def steady_load(api):
    """Counts whole answers by backend. Clients never retry, and any failure is raised."""
    answers, running = Counter(), True

    async def client(path, streamed):
        while running:
            body = {**asking(path, fresh_text()), "max_tokens": 8, "ignore_eos": True}
            if streamed:
                reply = (await api.stream(path, **body, stream_options={"include_usage": True}))[-1]
            else:
                reply = await api.post(path, **body)
            assert reply["usage"]["completion_tokens"] == 8
            answers[backend_of(reply)] += 1
            await asyncio.sleep(0.1)

    clients = [asyncio.create_task(client(path, flag)) for path in (CHAT, COMPLETIONS) for flag in (True, False) * 2]
    try:
        yield answers
    finally:
        running = False
        await asyncio.gather(*clients)


async def bring_back(fleet, backend, answers):
    before = answers[backend]
    await asyncio.to_thread(fleet.start, backend)
    await asyncio.to_thread(fleet.workers[backend].wait_for_log, "ready: ")
    await until(lambda: answers[backend] >= before + 3)


async def test_a_worker_renders_the_tokens_that_transformers_gives(fleet):
    from transformers import AutoTokenizer

    tokenizer, texts = AutoTokenizer.from_pretrained(fleet.model), ["One fish", "two fish, é"]
    async with authorized(fleet.workers["cpu"].url) as worker:
        chat = await worker.post(f"{CHAT}/render", messages=HI, stream=True)
        assert chat == {"token_ids": tokenizer.apply_chat_template(HI, add_generation_prompt=True)["input_ids"]}
        expected = [{"token_ids": tokenizer.encode(text)} for text in texts]
        assert await worker.post(f"{COMPLETIONS}/render", prompt=texts) == expected
        assert await worker.post(f"{COMPLETIONS}/render", prompt=[5, 6]) == [{"token_ids": [5, 6]}]
        assert (await worker.error(f"{CHAT}/render", messages=[]))["param"] == "messages"
        await worker.error(f"{COMPLETIONS}/render", prompt="a", model="other", status=404)


async def test_the_key_is_needed_through_the_router(fleet, api):
    assert (await api.post(CHAT, messages=HI, max_tokens=1))["model"] == "tiny"
    assert json.loads(get(f"{fleet.router.url}/v1/models", AUTHORIZED)[1])["data"][0]["id"] == "tiny"
    assert get(f"{fleet.router.url}/v1/models")[0] == 401
    async with connect(fleet.router.url) as stranger:
        for headers in ({}, {"Authorization": "Bearer wrong"}) * 20:  # enough to trip a breaker, if they counted
            await stranger.post(CHAT, messages=HI, headers=headers, status=401)
    await api.post(CHAT, messages=HI, max_tokens=1)


async def test_the_router_drops_the_key_on_the_other_routes(api):
    """docs/deployment.md states this limit. The worker refuses them, so nothing is let through without a key."""
    assert (await api.error("/v1/responses", input="Hi", status=401))["code"] == "invalid_api_key"
    await api.post("/v1/messages", model="tiny", messages=HI, max_tokens=2, status=401)


async def test_one_seed_gives_one_text_whichever_worker_answers(api):
    request, texts = {"messages": HI, "max_tokens": 12, "temperature": 0.8, "seed": 7}, {}
    for _ in range(10):  # a crowd makes the router spill a popular prompt onto the other workers
        for chunks in await asyncio.gather(*(api.stream(CHAT, **request) for _ in range(48))):
            text = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
            texts.setdefault(backend_of(chunks[0]), set()).add(text)
        if len(texts) == len(Fleet.BACKENDS):
            break
    whole = (await api.post(CHAT, **request))["choices"][0]["message"]["content"]
    assert texts == {backend: {whole} for backend in Fleet.BACKENDS}
    assert (await api.post(CHAT, **{**request, "seed": 8}))["choices"][0]["message"]["content"] != whole


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
async def test_requests_that_share_a_prefix_go_where_it_is_cached(api, path):
    def ask(prefix, length=1):
        return api.post(path, **asking(path, f"{prefix} {fresh_text(1)}"), max_tokens=length, ignore_eos=True)

    prefixes = [fresh_text(50) for _ in range(6)]
    # The first ones overlap, since an idle router sends every new prefix to one worker.
    homes = [backend_of(reply) for reply in await asyncio.gather(*(ask(prefix, 48) for prefix in prefixes))]
    assert len(set(homes)) > 1, "with every prefix on one worker, this would show nothing"
    for _ in range(3):
        for prefix, home in words.sample(list(zip(prefixes, homes, strict=True)), len(prefixes)):
            reply = await ask(prefix)
            assert backend_of(reply) == home
            assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= 64


async def test_a_client_that_leaves_frees_its_slot_on_the_worker(fleet, api):
    def total(name, **labels):
        return sum(fleet.metric(backend, name, **labels) for backend in Fleet.BACKENDS)

    aborted = total("vllm:request_success_total", finished_reason="abort")
    async with a_stream_on_each_worker(api) as streams:
        whole = asyncio.create_task(api.post(COMPLETIONS, prompt=fresh_text(), **ENDLESS))
        await until(lambda: total(RUNNING) == len(streams) + 1)
        whole.cancel()
    await until(lambda: total(RUNNING) == 0)
    assert total("vllm:request_success_total", finished_reason="abort") == aborted + len(streams) + 1


async def test_restarting_each_worker_in_turn_loses_no_request(fleet, api):
    async with steady_load(api) as answers:
        await until(lambda: len(answers) == len(Fleet.BACKENDS))
        for backend in Fleet.BACKENDS:
            async with authorized(fleet.workers[backend].url) as worker:  # so that it surely has work to drain
                body = {"prompt": "a", "max_tokens": 100, "ignore_eos": True, "stream": True}
                async with worker.session.post(COMPLETIONS, json=body) as response:
                    fleet.workers[backend].process.terminate()
                    assert (await response.text()).endswith("data: [DONE]\n\n")
            assert await asyncio.to_thread(fleet.workers[backend].process.wait, 60) == 0
            await bring_back(fleet, backend, answers)


async def test_killing_a_worker_breaks_only_its_own_streams(fleet, api):
    async with a_stream_on_each_worker(api) as streams:
        fleet.workers["cpu"].process.kill()
        async with steady_load(api) as answers:  # it starts before the router can have noticed
            for stream in streams:
                if stream.backend == "cpu":
                    with pytest.raises(aiohttp.ClientPayloadError):
                        await stream.task
            others = {stream: stream.chunks for stream in streams if stream.backend != "cpu"}
            await until(lambda: answers.total() >= 16 and all(one.chunks > seen + 20 for one, seen in others.items()))
            assert not any(stream.task.done() for stream in others)
            await bring_back(fleet, "cpu", answers)
