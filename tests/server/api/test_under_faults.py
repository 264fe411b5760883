import asyncio
import os
import shutil
import signal
import sys
from contextlib import asynccontextmanager

import pytest

from slotserve.backends import CacheGroup
from tests.support.http import COMPLETIONS, connect, serving
from tests.support.processes import ROOT, server_process
from tests.support.scripted import Scripted


@asynccontextmanager
async def faulty(model, *flags, ready=True):
    command = (sys.executable, "-m", "tests.support.faulty_server")
    with server_process(
        model,
        *flags,
        command=command,
        env={"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])},
        ready=ready,
    ) as server:
        async with connect(server.url) as api:
            yield server, api


async def probes(api):
    return [(await api.session.get(path)).status for path in ("/health", "/livez")]


async def open_stream(api, max_tokens):
    response = await api.session.post(COMPLETIONS, json={"prompt": "a", "max_tokens": max_tokens, "stream": True})
    assert response.status == 200
    return response


async def last_event(response):
    return (await response.text()).strip().split("\n\n")[-1]


async def exit_code(server):
    return await asyncio.to_thread(server.process.wait, 30)


@pytest.mark.parametrize(("fault", "cause"), [("hang", "no progress for 1 s"), ("die", "the worker exited")])
async def test_a_stuck_or_dead_backend_fails_the_probes_the_streams_and_the_process(tiny_model, fault, cause):
    async with faulty(tiny_model, "--stall-timeout", 1) as (server, api):
        await asyncio.sleep(1.1)
        stream = await open_stream(api, 4000)
        await asyncio.sleep(1.1)
        assert await probes(api) == [200, 200], "neither idling nor working is a stall"
        assert cause in (await api.error(COMPLETIONS, status=503, prompt=fault))["message"]
        assert await probes(api) == [503, 503]
        assert cause in await last_event(stream)
        assert await exit_code(server) == 1
        assert cause in server.log.splitlines()[-1]


async def test_a_runtime_that_keeps_returning_nothing_counts_as_stuck(real_model):
    class Silent(Scripted):
        async def step(self, batch, slots):
            await asyncio.sleep(0.01)
            return []

    async with serving(real_model, Silent(real_model, "a", cache_groups=()), stall_timeout=0.2) as api:
        assert "no progress" in (await api.error(COMPLETIONS, status=503, prompt="a"))["message"]


async def test_a_backend_whose_every_step_fails_is_given_up(real_model):
    class Broken(Scripted):
        async def step(self, batch, slots):
            raise RuntimeError

    async with serving(real_model, Broken(real_model, "a", cache_groups=(CacheGroup(9),))) as api:
        for status in [500] * 9 + [503]:
            await api.error(COMPLETIONS, status=status, prompt="a")
        assert await probes(api) == [503, 503]


async def test_a_loading_server_is_alive_but_not_ready(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "still-loading").touch()
    async with faulty(folder, ready=False) as (server, api):
        assert await probes(api) == [503, 200]
        assert (await api.error(COMPLETIONS, status=503, prompt="a"))["code"] == "loading"
        server.process.terminate()
        assert await exit_code(server) == 0


async def test_sigterm_refuses_new_work_and_finishes_the_rest(tiny_model):
    async with faulty(tiny_model) as (server, api):
        stream = await open_stream(api, 200)
        server.process.terminate()
        server.wait_for_log("draining")
        assert await probes(api) == [503, 200]
        await api.error(COMPLETIONS, status=503, prompt="a")
        assert await last_event(stream) == "data: [DONE]"
        assert await exit_code(server) == 0


async def test_a_delay_keeps_serving_and_the_deadline_ends_streams_with_an_error(tiny_model):
    async with faulty(tiny_model, "--shutdown-delay", 2, "--drain-timeout", 0.2) as (server, api):
        server.process.terminate()
        server.wait_for_log("draining")
        assert await probes(api) == [503, 200]
        assert "shutting down" in await last_event(await open_stream(api, 8000))
        assert await exit_code(server) == 0


async def test_a_second_signal_stops_at_once(tiny_model):
    async with faulty(tiny_model, "--drain-timeout", 1000) as (server, api):
        stream = await open_stream(api, 8000)
        server.process.send_signal(signal.SIGINT)
        server.wait_for_log("draining")
        server.process.send_signal(signal.SIGINT)
        assert "shutting down" in await last_event(stream)
        assert await exit_code(server) == 0
        assert "Traceback" not in server.log
