"""Two workers in the test's own loop, with the test as their router."""

from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.test_utils import TestServer

from tests.support.http import COMPLETIONS, serving

SECRET = "a secret that the workers share"
FOR_PREFILL = {"do_remote_decode": True, "do_remote_prefill": False, "remote_host": None}


def worker(model, backend=None, **settings):
    settings = {"kv_transfer_secret": SECRET, "served_model_name": "tiny", "threads": 1, **settings}
    return serving(model, backend, **settings if backend else {"kv_cache_tokens": 4096, **settings})


@asynccontextmanager
async def pair(model, backends=(None, None), **settings):
    async with worker(model, backends[0], **settings) as first, worker(model, backends[1], **settings) as second:
        yield first, second


@asynccontextmanager
async def stand_in(answer):
    """A peer, and the bodies that it has been sent."""
    seen = []

    async def handle(http):
        seen.append(await http.read())
        return await answer(http, seen[-1])

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", handle)
    async with TestServer(app) as server:
        yield str(server.make_url("")).rstrip("/"), seen


async def ticket_from(prefiller, path=COMPLETIONS, **body):
    reply = await prefiller.post(path, **{**body, "max_tokens": 1, "min_tokens": 1}, kv_transfer_params=FOR_PREFILL)
    return reply["kv_transfer_params"]


async def split(prefiller, decoder, path=COMPLETIONS, **body):
    return await decoder.post(path, **body, kv_transfer_params=await ticket_from(prefiller, path, **body))


def computed(reply):
    """Of the prompt's tokens."""
    return reply["usage"]["prompt_tokens"] - reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def metric(api, name, **labels):
    samples = [sample for family in api.server.state.metrics.registry.collect() for sample in family.samples]
    found = [one.value for one in samples if one.name == name and labels.items() <= one.labels.items()]
    assert found, name
    return sum(found)


def fetches(api, outcome):
    return metric(api, "slotserve:kv_fetches_total", outcome=outcome)


def holds_nothing(api):
    cache = api.scheduler.cache
    return not (cache.holds or cache.claims or cache.usage or metric(api, "slotserve:kv_offers"))
