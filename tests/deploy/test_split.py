"""vllm-router's prefill and decode split, with a torch worker before a cpu one."""

import asyncio
import json
import math
import random
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from typing import NamedTuple

import pytest
from aiohttp import web

from slotserve.server.transfer.wire import PATH
from tests.deploy.fleet import KEY, authorized, router_process, samples
from tests.server.relay.rig import cut_relay
from tests.server.transfer.pairs import SECRET, fetches, pair, stand_in, worker
from tests.support.http import CHAT, COMPLETIONS, connect, until
from tests.support.processes import ServerProcess, server_process
from tests.support.streams import GENERATING, MESSAGES, RESPONSES, folded_reply

words = random.Random()


@pytest.fixture(autouse=True)
def same_prompts_in_any_order(request):
    """Unlike backends may part at a near-tie, so no run gets to try new prompts."""
    words.seed(request.node.name)


class Split(NamedTuple):
    router: ServerProcess
    prefiller: ServerProcess
    decoder: ServerProcess


def split_router(prefill, decode):
    flags = ("--vllm-pd-disaggregation", "--prefill", prefill, "--decode", decode, "--worker-startup-check-interval=1")
    return router_process(*flags, env={"OPENAI_API_KEY": KEY})


@pytest.fixture(scope="module")
def split(plain_model):
    flags = ("--served-model-name", "tiny", "--dtype", "float32", "--threads", 1, "--kv-cache-tokens", 8192)
    env = {"SLOTSERVE_API_KEY": KEY, "SLOTSERVE_KV_TRANSFER_SECRET": SECRET}
    with ExitStack() as stack:
        workers = [
            stack.enter_context(server_process(plain_model, "--backend", backend, *flags, env=env, ready=False))
            for backend in ("torch", "cpu")
        ]
        for one in workers:
            one.wait_for_log("ready: ")
        yield Split(stack.enter_context(split_router(*(one.url for one in workers))), *workers)


@pytest.fixture
async def api(split):
    async with connect(split.router.url) as api:
        yield api


@pytest.fixture
async def alone(split):
    """The decoder, by itself. Its callers set a salt, so that it computes everything."""
    async with authorized(split.decoder.url) as api:
        yield api


def total(process, name):
    return sum(one.value for one in samples(process.url) if one.name == name)


def computed_by(process):
    return total(process, "vllm:prefix_cache_queries_total") - total(process, "vllm:prefix_cache_hits_total")


def fresh_text():
    return " ".join("".join(words.choices("abcdefghijklmnopqrstuvwxyz", k=4)) for _ in range(words.randint(30, 60)))


def asking(path):
    text = fresh_text()
    fields = {
        COMPLETIONS: {"prompt": text, "max_tokens": 12},
        RESPONSES: {"input": text, "max_output_tokens": 12},
    }.get(path, {"messages": [{"role": "user", "content": text}], "max_tokens": 12})
    return {"model": "tiny", "temperature": 0, **fields}


async def text_of(api, path, body, *, stream=False):
    if stream and path in (MESSAGES, RESPONSES):
        deltas = [event.get("delta", "") for event in await api.named_events(path, **body)]
        return "".join(delta if isinstance(delta, str) else delta.get("text", "") for delta in deltas)
    if stream:
        choices = [chunk["choices"][0] for chunk in await api.stream(path, **body)]
        return "".join(one["text"] if path == COMPLETIONS else one["delta"].get("content", "") for one in choices)
    reply = await api.post(path, **body)
    assert "kv_transfer_params" not in reply
    if path in (MESSAGES, RESPONSES):
        return (reply if path == MESSAGES else reply["output"][0])["content"][0]["text"]
    return reply["choices"][0]["text"] if path == COMPLETIONS else reply["choices"][0]["message"]["content"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", GENERATING)
async def test_it_gives_one_workers_text_and_the_decoder_computes_one_token(split, api, alone, path, stream):
    body = asking(path)
    before = computed_by(split.decoder)
    text = await text_of(api, path, body, stream=stream)
    assert computed_by(split.decoder) - before == 1
    assert text
    assert text == await text_of(alone, path, body | {"cache_salt": "apart"})
    await until(lambda: total(split.prefiller, "slotserve:kv_offers") == 0)


async def test_many_requests_at_once(split, api, alone):
    bodies = [asking(COMPLETIONS) | {"prompt": [fresh_text(), fresh_text()], "n": 2, "seed": 1} for _ in range(8)]
    before = total(split.decoder, "vllm:external_prefix_cache_hits_total")
    replies = await asyncio.gather(*(api.post(COMPLETIONS, **body | {"temperature": 0.5}) for body in bodies))
    moved = total(split.decoder, "vllm:external_prefix_cache_hits_total") - before
    assert moved == sum(reply["usage"]["prompt_tokens"] - 2 for reply in replies)
    for body, reply in zip(bodies, replies, strict=True):
        own = await alone.post(COMPLETIONS, **body | {"temperature": 0.5}, cache_salt="apart")
        assert (reply["choices"], reply["usage"]) == (own["choices"], own["usage"])


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (COMPLETIONS, {"logprobs": 2}),
        (COMPLETIONS, {"logprobs": 2, "echo": True}),
        (COMPLETIONS, {"logprobs": 2, "prompt_logprobs": 1}),
        (COMPLETIONS, {"logprobs": 0, "echo": True, "max_tokens": 0}),
        (CHAT, {"logprobs": True, "top_logprobs": 2, "prompt_logprobs": 1}),
        (CHAT, {"response_format": {"type": "json_object"}, "return_token_ids": True}),
        (CHAT, {"min_tokens": 5, "max_completion_tokens": 12}),
    ],
)
async def test_the_routers_edits_and_merging_change_no_reply(api, alone, path, fields):
    def shape(reply):
        kept = [reply["choices"], reply["usage"], reply.get("prompt_logprobs")]
        numbers = []
        return json.loads(
            json.dumps(kept, sort_keys=True), parse_float=lambda text: numbers.append(float(text))
        ), numbers

    body = asking(path) | fields
    moved, moved_numbers = shape(await api.post(path, **body))
    own, own_numbers = shape(await alone.post(path, **body, cache_salt="apart"))
    assert moved == own
    assert moved_numbers == pytest.approx(own_numbers, abs=1e-3)


async def test_routes_that_generate_nothing_work_and_errors_come_through(api, alone):
    for path, body in [("/tokenize", {"prompt": "a b"}), ("/v1/messages/count_tokens", asking(MESSAGES))]:
        assert await api.post(path, **body) == await alone.post(path, **body)
    assert (await api.error(COMPLETIONS, prompt="a", max_tokens=10**6))["param"] == "max_tokens"


@asynccontextmanager
async def routed(prefiller, decoder):
    """The router starts in a thread, since it waits for workers that live in this loop."""
    async with AsyncExitStack() as stack:
        router = await asyncio.to_thread(stack.enter_context, split_router(prefiller.server.url, decoder.server.url))
        yield await stack.enter_async_context(connect(router.url, router))


async def test_a_forged_or_truncated_transfer_changes_no_output(plain_model):
    async def pass_on(http, order):
        async with prefiller.session.post(PATH, data=order) as response:
            return web.Response(body=damage(await response.read()))

    async with (
        stand_in(pass_on) as (url, _),
        worker(plain_model, kv_transfer_url=url) as prefiller,
        worker(plain_model) as decoder,
        routed(prefiller, decoder) as api,
    ):
        for damage in (lambda data: data[:-999], lambda data: bytes(999) + data[999:]):  # noqa: B007
            body = asking(CHAT) | {"logprobs": True}
            reply = await api.post(CHAT, **body)
            assert reply["choices"] == (await decoder.post(CHAT, **body, cache_salt="apart"))["choices"]
        assert fetches(decoder, "corrupt") == 2


async def test_a_clients_own_ticket_is_not_believed(plain_model):
    """The router passes it on if the prefill worker gives none."""
    async with (
        worker(plain_model, kv_transfer_secret=None) as prefiller,
        worker(plain_model, kv_transfer_secret="a secret of the client's own") as clients,
        worker(plain_model) as decoder,
        routed(prefiller, decoder) as api,
    ):
        body = asking(CHAT) | {"logprobs": True}
        forged = (await clients.post(CHAT, **body, kv_transfer_params={"do_remote_decode": True}))["kv_transfer_params"]
        reply = await api.post(CHAT, **body, kv_transfer_params=forged)
        assert reply["choices"] == (await decoder.post(CHAT, **body, cache_salt="apart"))["choices"]
        assert (fetches(decoder, "untrusted"), fetches(decoder, "fetched")) == (1, 0)


async def test_a_stream_that_breaks_is_resumed_through_the_split(plain_model):
    """With no prefix cache, each attempt fetches the prompt again. The router's own key is not the workers'."""
    async with (
        pair(plain_model, enable_prefix_caching=False, api_key="own") as (prefiller, decoder),
        routed(prefiller, decoder) as router,
        cut_relay(router, api_key="own") as api,
    ):
        api.session.headers["Authorization"] = "Bearer own"
        for path in GENERATING:
            body = asking(path) | {"stream": True, "temperature": 1, "seed": 3}
            api.cutter.cut = lambda: (math.inf, 0)
            undisturbed = await folded_reply(api.session, path, body)
            cuts = iter([(2, 5)])  # after the first tokens
            api.cutter.cut = lambda cuts=cuts: next(cuts, (math.inf, 0))
            assert await folded_reply(api.session, path, body) == undisturbed
        assert (api.cutter.cuts, fetches(decoder, "fetched")) == (4, 12)
