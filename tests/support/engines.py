"""An engine in the test's own loop, without text or HTTP."""

import asyncio
from contextlib import asynccontextmanager

from slotserve.backends import LoadConfig
from slotserve.backends.cpu.backend import CpuBackend, CpuOptions
from slotserve.sampling import SamplingParams
from slotserve.server.contract.rig import complete
from slotserve.server.engine import Engine, Job


def cpu(**options):
    return CpuBackend(CpuOptions(**options))


@asynccontextmanager
async def running_engine(backend, model=None, *, end_ids=frozenset(), **config):
    try:
        engine = Engine(backend, await backend.load(LoadConfig(model=model, **config)), end_ids)
        task = asyncio.create_task(engine.run())
        try:
            yield engine
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
    finally:
        await backend.close()


async def generate(engine, prompt, **params):
    return await complete(engine, Job(list(prompt), SamplingParams(**params)))
