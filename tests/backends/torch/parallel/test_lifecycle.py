"""Ranks that fail, are killed, are signalled, and are started by torchrun."""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from slotserve.server.engine.job import StoppedError
from tests.support.engines import generate, running_engine
from tests.support.http import COMPLETIONS, connect, serving, until
from tests.support.ports import free_port
from tests.support.processes import COMMAND, environment, server_process

from .helpers import TENSOR, children, followers, listening_addresses, on_cpu, running
from .planted import TIGHT_BLOCKS, TightRank

FLAGS = ("--backend", "torch", "--backend-option", "device=cpu", "--threads", "1", "--tensor-parallel-size", "2")
GREEDY = {"prompt": "Once upon a time", "temperature": 0, "max_tokens": 12}
LOOPBACK = "0100007F"


async def health(api):
    async with api.session.get("/health") as response:
        return response.status


async def test_the_tightest_rank_sizes_the_cache_and_its_error_ends_the_streams(checkpoint):
    async with running_engine(on_cpu(TightRank), checkpoint("llama")[0], threads=1, **TENSOR) as engine:
        assert [group.blocks for group in engine.limits.cache_groups] == [TIGHT_BLOCKS]
        assert (await generate(engine, [1, 2, 3], max_tokens=1)).tokens
        with pytest.raises(StoppedError, match="rank 1 has failed: out of memory"):
            await generate(engine, [13], max_tokens=1)
        await until(lambda: not any(map(running, followers())))


async def test_a_rank_lost_while_idle_fails_health_and_ends_the_rest(tiny_model):
    with server_process(tiny_model, *FLAGS, "--pipeline-parallel-size", 2) as server:
        ranks = followers(server.process.pid)
        assert len(ranks) == 3
        for pid in (server.process.pid, *ranks):
            assert listening_addresses(pid) == {LOOPBACK}
        async with connect(server.url) as api:
            grammar = {"structured_outputs": {"choice": ["yes", "no"]}}
            assert (await api.post(COMPLETIONS, **GREEDY, **grammar))["choices"][0]["text"] in ("yes", "no")
            assert await health(api) == 200
            os.kill(ranks[1], signal.SIGKILL)
            server.wait_for_log("rank 2 was lost")
            assert await health(api) == 503
        assert server.process.wait(60) == 1
        assert not any(map(running, ranks))


async def test_killing_rank_0_leaves_no_orphan(tiny_model):
    with server_process(tiny_model, *FLAGS) as server:
        (rank,) = followers(server.process.pid)
        async with connect(server.url) as api:
            body = {**GREEDY, "max_tokens": 1000, "ignore_eos": True, "stream": True}
            async with api.session.post(COMPLETIONS, json=body) as response:
                await response.content.readline()
                server.process.kill()
        await until(lambda: not running(rank))


async def test_signals_to_every_rank_still_drain(tiny_model):
    with server_process(tiny_model, *FLAGS, "--shutdown-delay", 0, command=("setsid", *COMMAND)) as server:
        (rank,) = followers(server.process.pid)
        assert os.getpgid(rank) == server.process.pid
        async with connect(server.url) as api:
            body = {**GREEDY, "max_tokens": 100, "ignore_eos": True, "stream": True}
            async with api.session.post(COMPLETIONS, json=body) as response:
                await response.content.readline()
                os.kill(rank, signal.SIGINT)
                os.killpg(server.process.pid, signal.SIGTERM)
                rest = await response.text()
        assert '"finish_reason":"length"' in rest.replace(" ", "")
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log
        assert not running(rank)


def torchrun(node, port):
    hosts = ("--nnodes", "2", "--node-rank", str(node), "--master-addr", "127.0.0.1", "--master-port", str(port))
    return (sys.executable, "-m", "torch.distributed.run", *hosts, "-m", "slotserve.server")


@contextmanager
def second_host(port, model, env):
    process = subprocess.Popen([*torchrun(1, port), "serve", str(model), *FLAGS], env=environment(env))
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(60)
        finally:
            process.kill()


async def test_two_hosts_under_torchrun(tiny_model):
    async with serving(tiny_model) as api:
        expected = (await api.post(COMPLETIONS, **GREEDY))["choices"][0]["text"]
    port = free_port()
    env = {"GLOO_SOCKET_IFNAME": "lo", "SLOTSERVE_SHUTDOWN_DELAY": 0}
    with second_host(port, tiny_model, env) as second:
        with server_process(tiny_model, *FLAGS, command=torchrun(0, port), env=env) as server:
            (leader,), (follower,) = children(server.process.pid), children(second.pid)
            async with connect(server.url) as api:
                assert (await api.post(COMPLETIONS, **GREEDY))["choices"][0]["text"] == expected
            os.kill(leader, signal.SIGTERM)
            assert await asyncio.to_thread(server.process.wait, 60) == 0
        assert await asyncio.to_thread(second.wait, 60) == 0
        assert not running(follower)
