"""A step backend at the edges of its life: closed while it loads, and idle on a device that dies."""

import asyncio
import gc
import threading
import weakref

import pytest

from slotserve.backends import BackendError, LoadConfig
from slotserve.backends.cpu import CpuBackend
from slotserve.backends.torch import TorchBackend
from slotserve.backends.torch.options import TorchOptions
from tests.support.engines import running_engine


class SlowToLoad(CpuBackend):
    """Stops once the weights are read, where nothing looks for a cancellation any more."""

    def __init__(self):
        super().__init__()
        self.reached = threading.Event()
        self.released = threading.Event()

    def create_runner(self, model, max_tokens, max_logit_rows):
        self.model = weakref.ref(model)
        return super().create_runner(model, max_tokens, max_logit_rows)

    def runs_ahead(self):
        self.thread = threading.current_thread()
        self.reached.set()
        assert self.released.wait(20)
        return False


async def test_a_load_that_ends_after_the_close_keeps_no_weights(plain_model):
    backend = SlowToLoad()
    loading = asyncio.create_task(backend.load(LoadConfig(model=plain_model, threads=1)))
    assert await asyncio.to_thread(backend.reached.wait, 20)
    loading.cancel()
    await backend.close()
    backend.released.set()
    await asyncio.to_thread(backend.thread.join, 20)
    await asyncio.sleep(0)
    gc.collect()
    assert backend.model() is None


@pytest.mark.slow
async def test_torch_reports_a_device_that_dies_while_idle(plain_model, monkeypatch):
    from slotserve.backends.torch.device import Device

    backend = TorchBackend(TorchOptions(device="cpu"))
    backend.check_seconds = 0.01
    async with running_engine(backend, plain_model, threads=1, kv_cache_tokens=64):
        failure = asyncio.create_task(backend.failure())
        await asyncio.sleep(0.05)
        assert not failure.done()
        monkeypatch.setattr(Device, "fault", lambda device: "it has fallen off the bus")
        with pytest.raises(BackendError, match="device cpu has failed: it has fallen off the bus"):
            await asyncio.wait_for(failure, 5)
