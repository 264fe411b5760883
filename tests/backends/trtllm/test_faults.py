import asyncio
import signal
import subprocess
import sys

import pytest

from slotserve.backends import BackendError, StartupError
from slotserve.backends.trtllm import backend as backend_module
from tests.backends.trtllm.driving import PROMPT, loaded, trtllm
from tests.backends.trtllm.models import greedy, load_model, save_engine
from tests.support.http import serving, until

DOOMED = [40, 41]


async def test_one_failure_spares_the_others(route, small):
    bench, model, options = route
    bench.fail_prompt = DOOMED
    async with loaded(model, options) as driver:
        driver.seat(0, max_tokens=20)
        driver.seat(1, DOOMED)
        spared, failed = await driver.finish(0, 1)
        assert failed.error.endswith("planted failure")
        assert spared.tokens == greedy(load_model(small), PROMPT, 20)
        assert (await driver.reply()).tokens == spared.tokens[:8]


async def test_a_dead_executor_stops_the_backend(route):
    bench, model, options = route
    bench.die_prompt = DOOMED
    async with loaded(model, options) as driver:
        with pytest.raises(BackendError, match="TensorRT-LLM has stopped"):
            await driver.reply(DOOMED)


async def test_an_executor_that_died_while_idle_stops_it_too(route):
    bench, model, options = route
    async with loaded(model, options) as driver:
        bench.cores[0].stop()
        with pytest.raises(BackendError, match="shut"):
            await driver.reply()


async def test_a_broken_gpu_stops_the_backend_though_it_only_fails_requests(route):
    bench, model, options = route
    async with loaded(model, options) as driver:
        bench.broken = True
        assert "illegal memory access" in (await driver.reply()).error
        with pytest.raises(BackendError, match="illegal memory access"):
            await asyncio.wait_for(driver.backend.failure(), backend_module.PROBE_SECONDS - 1)
        with pytest.raises(BackendError):
            await driver.step()


@pytest.mark.parametrize(("fault", "named"), [("broken", "illegal memory access"), ("stalled", "no answer")])
async def test_an_idle_runtime_is_probed(route, monkeypatch, fault, named):
    bench, model, options = route
    monkeypatch.setattr(backend_module, "PROBE_SECONDS", 0.01)
    monkeypatch.setattr(backend_module, "PROBE_PATIENCE", 2000)
    async with loaded(model, options) as driver:
        bench.jobs.clear()
        watching = asyncio.create_task(driver.backend.failure())
        await until(lambda: len(bench.jobs) > 3)
        assert not watching.done()
        monkeypatch.setattr(backend_module, "PROBE_PATIENCE", 20 if fault == "stalled" else 2000)
        setattr(bench, fault, True)
        with pytest.raises(BackendError, match=named):
            await asyncio.wait_for(watching, 20)


async def test_a_gpu_that_breaks_while_idle_stops_the_server(install, tiny_model, monkeypatch):
    bench = install("1.2")
    monkeypatch.setattr(backend_module, "PROBE_SECONDS", 0.01)
    monkeypatch.setattr(backend_module, "PROBE_PATIENCE", 2000)
    async with serving(tiny_model, trtllm()) as api:
        bench.broken = True
        await until(lambda: api.server.state.failure)
        assert "illegal memory access" in api.server.state.failure


@pytest.mark.parametrize(
    "breaks_on",
    [lambda job: len(job.prompt) > 64, lambda job: job.cancelled, lambda job: job.sampler.bias is not None],
    ids=["a chunked prompt", "an abort", "a bias"],
)
async def test_a_runtime_that_breaks_in_the_checks_fails_the_load(install, small, breaks_on):
    install("1.2").breaks_on = breaks_on
    with pytest.raises(StartupError, match="illegal memory access"):
        async with loaded(small, max_num_batched_tokens=64):
            pass


@pytest.mark.parametrize("hangs", [False, True])
async def test_workers_are_killed_only_if_the_shutdown_hangs(install, small, monkeypatch, hangs):
    bench = install("1.2")
    bench.spawns_worker = True
    monkeypatch.setattr(backend_module, "SHUTDOWN_SECONDS", 0.1 if hangs else 20)
    async with loaded(small):
        bystander = await asyncio.create_subprocess_exec("sleep", "60")
        if hangs:
            bench.calls_return.clear()
    try:
        assert bench.workers[0].wait(10) == -(signal.SIGKILL if hangs else signal.SIGTERM)
    finally:
        bystander.terminate()
    assert await bystander.wait() == -signal.SIGTERM


def test_the_process_exits_though_mpi_would_wait_for_the_abandoned_workers():
    program = """
import sys, threading, types
from slotserve.backends.trtllm.workers import abandon
sys.modules["mpi4py"] = types.ModuleType("mpi4py")
threading._register_atexit(threading.Event().wait)
abandon(set())
sys.exit("the backend has failed")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (1, "the backend has failed\n")


async def test_release_aborts_and_the_slots_next_request_gets_only_its_own_tokens(route, small):
    bench, model, options = route
    async with loaded(model, options) as driver:
        driver.seat(0, [50], max_tokens=390)
        while not await driver.step():
            pass
        abandoned = bench.jobs[-1]
        driver.backend.release(0)
        assert (await driver.reply()).tokens == greedy(load_model(small), PROMPT, 8)
        await until(lambda: abandoned.done)
        assert abandoned.cancelled
    assert not bench.cores[0].alive


async def test_an_engine_request_with_logits_is_left_to_finish(install, small, tmp_path):
    bench = install("1.2")
    async with loaded(save_engine(tmp_path / "engine", small), {"gather_generation_logits": True}) as driver:
        driver.seat(0, max_tokens=100, logprobs=0)
        while not await driver.step():
            pass
        abandoned = bench.jobs[-1]
        driver.backend.release(0)
        assert len((await driver.reply()).tokens) == 8
        await until(lambda: abandoned.done)
        assert len(abandoned.output) == 100


@pytest.mark.parametrize("calls_block", [False, True])
async def test_a_hung_runtime_blocks_nothing(route, monkeypatch, caplog, calls_block):
    bench, model, options = route
    monkeypatch.setattr(backend_module, "SHUTDOWN_SECONDS", 0.1 if calls_block else 20)
    async with loaded(model, options) as driver:
        bench.stalled = True
        bench.jobs.clear()
        driver.seat(0)
        assert await driver.step() == []
        await until(lambda: bench.jobs)
        if calls_block:
            bench.calls_return.clear()
        driver.seat(1)
        assert await driver.step() == []
        driver.backend.release(0)
        assert await driver.step() == []
        await asyncio.wait_for(driver.backend.close(), 30)
    assert ("did not shut down" in caplog.text) == calls_block


async def test_a_runtime_that_hangs_from_the_start_fails_the_load(route, monkeypatch):
    bench, model, options = route
    bench.stalled = True
    monkeypatch.setattr(backend_module, "CHECK_SECONDS", 0.1)
    with pytest.raises(StartupError, match="gave no answer"):
        async with loaded(model, options):
            pass
