import asyncio

import pytest

from slotserve.backends import BackendError, StartupError
from slotserve.backends.trtllm import backend as backend_module
from tests.backends.trtllm.driving import PROMPT, loaded
from tests.backends.trtllm.models import greedy, load_model, save_engine
from tests.support.http import until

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
