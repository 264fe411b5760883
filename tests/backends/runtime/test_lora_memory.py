"""An adapter's memory comes back as soon as it is not needed, with the garbage collector off."""

import asyncio
import gc
import tracemalloc
import weakref
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from slotserve.backends import LoadConfig
from slotserve.backends.runtime import lora
from slotserve.backends.runtime.synthetic import trial_batch
from slotserve.sampling import SlotBuffer
from tests.support.engines import complete, cpu, running_engine
from tests.support.http import COMPLETIONS, serving, until
from tests.support.plain import save_plain_adapter

from .test_lora import LOAD, UNLOAD, ask, change, job

ADAPTER_BYTES = 4 * 2**20  # a little less than one takes
SLACK = ADAPTER_BYTES // 8


@pytest.fixture(scope="module")
def store(tmp_path_factory, plain_model):
    folder = tmp_path_factory.mktemp("adapters")
    for seed, name in enumerate(("a", "b", "spoilt")):
        save_plain_adapter(folder / name, plain_model, seed=seed, r=512)
    file = folder / "spoilt/adapter_model.safetensors"
    tensors = {name: tensor.copy() for name, tensor in load_file(file).items()}
    tensors[max(tensors)][0, 0] = np.inf  # so all the others are read before it is refused
    save_file(tensors, file)
    return folder


@pytest.fixture
def held():
    """Gives the bytes that NumPy's arrays take."""

    def measure():
        snapshot = tracemalloc.take_snapshot()
        return sum(trace.size for trace in snapshot.traces if trace.domain == np.lib.tracemalloc_domain)

    gc.collect()
    gc.disable()
    tracemalloc.start()
    yield measure
    tracemalloc.stop()
    gc.enable()


@pytest.fixture
def variants(monkeypatch):
    """The updates that are alive. They own the adapters' weights, on whatever device."""
    alive = weakref.WeakSet()

    class Watched(lora._StackedUpdate):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            alive.add(self)

    monkeypatch.setattr(lora, "_StackedUpdate", Watched)
    gc.disable()
    yield alive
    gc.enable()


@pytest.mark.parametrize("isa", ["auto", "numpy"])
async def test_unloading_replacing_and_failing_leave_nothing(plain_model, store, held, isa):
    async with serving(plain_model, lora_dir=store, backend_option=[f"isa={isa}"], kv_cache_tokens=1024) as api:
        empty = held()
        await change(api, LOAD, lora_name="x", lora_path="a")
        await ask(api, "x")
        one = held()
        assert one > empty + ADAPTER_BYTES

        await change(api, LOAD, lora_name="x", lora_path="b", load_inplace=True)
        assert held() < one + SLACK
        assert "too large" in (await api.error(LOAD, lora_name="y", lora_path="spoilt"))["message"]
        assert held() < one + SLACK
        await change(api, UNLOAD, lora_name="x")
        assert held() < empty + SLACK


async def test_no_backend_keeps_an_unloaded_adapter(plain_model, store, backend, variants):
    running = backend()
    async with running_engine(running, plain_model, dynamic_adapters=True, kv_cache_tokens=1024) as engine:
        await running.set_adapters({1: store / "a"})
        await complete(engine, job(1))
        assert variants
        await running.set_adapters({})
        assert not variants


async def test_a_prompt_that_is_left_midway_keeps_no_adapter(plain_model, store, variants):
    backend = cpu()
    await backend.load(LoadConfig(model=plain_model, adapters={"a": store / "a"}, kv_cache_tokens=1024))
    try:
        batch = trial_batch([(0, 8)], 32)
        batch = replace(batch, adapters=np.ones(1, np.int32))
        assert not await backend.step(batch, SlotBuffer.allocate(1, 16))
        assert variants
        await backend.set_adapters({})
        assert not variants
    finally:
        await backend.close()


@pytest.mark.parametrize("ending", ["finishes", "leaves"])
async def test_the_last_request_frees_an_unloaded_adapter(plain_model, store, variants, ending):
    backend = cpu()
    step, resumed = backend.step, asyncio.Event()

    async def paused_step(batch, slots):
        await resumed.wait()
        return await step(batch, slots)

    backend.step = paused_step
    async with serving(plain_model, backend, lora_dir=store) as api:
        await change(api, LOAD, lora_name="a", lora_path="a")
        request = asyncio.create_task(api.post(COMPLETIONS, model="a", prompt="Hi", max_tokens=4))
        await until(lambda: api.scheduler.running)
        await change(api, UNLOAD, lora_name="a")
        assert variants
        if ending == "finishes":
            resumed.set()
            await request
        else:
            request.cancel()
        await until(lambda: not variants)
        resumed.set()  # a step that names the freed adapter must do no harm
        await api.post(COMPLETIONS, prompt="Hi", max_tokens=2)


async def test_an_adapters_number_changes_neither_its_memory_nor_its_answer(plain_model, store, held):
    backend = cpu()
    seen = []
    async with running_engine(backend, plain_model, dynamic_adapters=True, kv_cache_tokens=1024) as engine:
        for number in (1, 250):
            await backend.set_adapters({number: store / "a"})
            seen.append(((await complete(engine, job(number))).logprobs, held()))
    (first, before), (second, after) = seen
    assert first == second
    assert abs(after - before) < SLACK
