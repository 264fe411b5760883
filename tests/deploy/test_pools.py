"""Fast and slow workers behind vllm-router and the relay. Their steps take simulated time, and nothing is timed."""

import asyncio
import math
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager

import pytest

from slotserve.server.relay import paces
from tests.deploy.fleet import router_process, shipped_router_flags
from tests.server.relay.rig import relaying
from tests.support.http import CHAT, COMPLETIONS, connect, serving
from tests.support.paced import BODIES, Paced


@pytest.fixture
def fleet_of(plain_model, monkeypatch):
    monkeypatch.setattr(paces, "MAX_SEARCH_SECONDS", math.inf)

    @asynccontextmanager
    async def start(*steps_ms):
        """Clients of the relay and of the router, and a device for each step time."""
        devices, urls = [], []
        async with AsyncExitStack() as stack:
            for step_ms in steps_ms:
                devices.append(Paced(plain_model, monkeypatch, step_ms, max_num_seqs=2))
                worker = await stack.enter_async_context(serving(plain_model, devices[-1], target_itl_ms=25))
                urls.append(worker.server.url)
            launch = router_process(*shipped_router_flags(), "--worker-urls", *urls)
            router = await asyncio.to_thread(stack.enter_context(ExitStack()).enter_context, launch)
            clients = [await stack.enter_async_context(opened(router.url)) for opened in (relaying, connect)]
            yield *clients, *devices

    return start


async def test_a_slow_pool_gets_requests_only_while_the_fast_one_is_saturated(fleet_of):
    async with fleet_of(50, 10) as (relay, router, slow, fast):
        fast.delay = slow.delay = 0.01
        endless = {"prompt": "Go on", "max_tokens": 8000, "stream": True}
        async with relay.session.post(COMPLETIONS, json=endless):  # so that the router prefers the slow worker
            for path, body in BODIES.items():
                await relay.post(path, **body)
                async with relay.session.post(path, json={**body, "stream": True}) as response:
                    assert (response.status, '"error":{' in await response.text()) == (200, False)
        assert (slow.served, fast.served) == (0, 9)
        registry = relay.server.state.metrics.registry
        assert registry.get_sample_value("slotserve:relay_retries_total", {"cause": "declined"}) > 0

        for path, body in BODIES.items():  # with no relay, nobody is refused either
            await router.post(path, **body)

        slow.rows.clear()
        open_streams = []
        while not slow.served:
            assert len(open_streams) < 200
            body = {**endless, "prompt": f"{len(open_streams)} " * 8}
            open_streams.append(asyncio.ensure_future(relay.session.post(COMPLETIONS, json=body)))
            await asyncio.sleep(0.3)
        assert len(open_streams) > fast.limits.max_num_seqs
        for stream in open_streams:
            stream.cancel()
        await asyncio.wait(open_streams)


async def test_a_fleet_in_which_nobody_can_meet_the_target_serves_everyone(fleet_of):
    async with fleet_of(250, 50) as (relay, _, slower, slow):
        await asyncio.gather(*(relay.post(path, **body) for path, body in BODIES.items()))
        await relay.stream(CHAT, **BODIES[CHAT])
        assert slower.served + slow.served == 5
