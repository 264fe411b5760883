"""An NPU that has died is never taken for a healthy one: after an error, at load, or while idle."""

import asyncio
import contextlib
import threading

import pytest

from slotserve.backends import BackendError, LoadConfig, StartupError
from slotserve.backends.ascend import AscendBackend, AscendOptions
from slotserve.backends.runtime import health
from slotserve.sampling import SamplingParams
from slotserve.server.engine import Engine, Job
from tests.backends.torch.parallel.helpers import TENSOR, on_cpu
from tests.backends.torch.parallel.planted import DyingRank
from tests.support.engines import running_engine

from .runtime import LaunchError
from .test_faults import raising


@contextlib.asynccontextmanager
async def loaded(model, **config):
    backend = AscendBackend(AscendOptions(graphs=config.pop("graphs", False)))
    backend.check_seconds = 0.01
    try:
        limits = await backend.load(LoadConfig(model=model, max_num_batched_tokens=16, **config))
        yield backend, Engine(backend, limits, frozenset())
    finally:
        await backend.close()


async def assert_the_next_request_stops(engine, reported):
    with engine.submit([Job([1, 2, 3], SamplingParams())]):  # noqa: SIM117
        with pytest.raises(BackendError, match=f"^NPU 0 has failed: .*{reported}.*$"):
            await asyncio.wait_for(engine.run(), 20)


@pytest.mark.parametrize(
    ("chip", "operator", "error", "reported"),
    [
        ("A2", "npu_swiglu", RuntimeError("aclrtSynchronizeStream, error code is 507015\n[Error]: aicore"), "507015"),
        ("A2", "npu_swiglu", LaunchError("NPU out of memory"), "Inner error"),
        ("310P", "_npu_flash_attention_v3", RuntimeError("no room for the workspace"), "Inner error"),
    ],
)
async def test_a_device_fault_stops_the_engine(npu, fusable, operator, error, reported):
    async with loaded(fusable[0]) as (_, engine):
        npu.kernels[operator] = raising(error)
        await assert_the_next_request_stops(engine, reported)


async def test_any_error_after_which_waits_fail_stops_the_engine(npu, fusable):
    async with loaded(fusable[0]) as (_, engine):
        npu.npu.broken = True
        await assert_the_next_request_stops(engine, "abnormal state")


async def test_a_death_whose_one_error_was_replaced_stops_the_engine(npu, fusable):
    """As when it is first raised within a program's own code."""

    def processor(logits, draws):
        npu.npu._die()
        raise ValueError("something else")

    async with loaded(fusable[0], logits_processors=[processor]) as (_, engine):
        await assert_the_next_request_stops(engine, "no longer runs operators")


@pytest.mark.parametrize(
    ("kill", "reported"),
    [
        (lambda runtime: runtime._die(), "no longer runs operators"),
        (lambda runtime: setattr(runtime, "broken", True), "abnormal state"),
    ],
    ids=["in silence", "trapped"],
)
async def test_a_death_while_idle_is_reported(npu, fusable, kill, reported):
    async with loaded(fusable[0]) as (backend, _):
        failure = asyncio.ensure_future(backend.failure())
        await asyncio.sleep(0.05)
        assert not failure.done()
        await backend._worker.run(lambda: kill(npu.npu))
        with pytest.raises(BackendError, match=f"^NPU 0 has failed: .*{reported}"):
            await asyncio.wait_for(failure, 20)


async def test_a_device_that_hangs_while_idle_is_reported(npu, fusable, monkeypatch):
    monkeypatch.setattr(health, "_ANSWER_SECONDS", 0.05)
    async with loaded(fusable[0]) as (backend, _):
        released = threading.Event()
        npu.npu.synchronize = lambda device: released.wait(20)
        with pytest.raises(BackendError, match="NPU 0 has not answered"):
            await asyncio.wait_for(backend.failure(), 20)
        released.set()


async def test_another_ranks_death_while_idle_is_reported(fusable, tmp_path, monkeypatch):
    monkeypatch.setenv("DEATH_NOTICE", str(notice := tmp_path / "dead"))
    async with running_engine(backend := on_cpu(DyingRank), fusable[0], threads=1, kv_cache_tokens=64, **TENSOR):
        notice.touch()
        with pytest.raises(BackendError, match=r"rank 1.*its device is gone"):
            await asyncio.wait_for(backend.failure(), 20)


@pytest.mark.parametrize("chip", ["310P"])
async def test_a_check_that_kills_the_device_ends_the_load(npu, fusable):
    npu.npu.SyncLaunchStream = raising(RuntimeError("not on this chip"))
    npu.kernels["_npu_paged_attention"] = raising(RuntimeError("tiling failed"))
    with pytest.raises(StartupError, match=r"NPU 0 failed during the check of .*_npu_paged_attention.*fused=false"):
        async with loaded(fusable[0]):
            pass


async def test_a_capture_that_kills_the_device_ends_the_load(npu, fusable):
    npu.kernels["npu_fused_infer_attention_score.out"] = raising(LaunchError("no stream"))
    with pytest.raises(StartupError, match=r"NPU 0 failed during the capture of graphs.*graphs=false"):
        async with loaded(fusable[0], graphs=True):
            pass
