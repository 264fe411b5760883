"""Runs the real server over a scripted backend, which a prompt can tell to hang or die."""

import asyncio
import threading
from pathlib import Path

from slotserve.backends import BackendError
from slotserve.backends.machine.threads import Worker
from slotserve.server import cli
from slotserve.server.service import loading
from tests.support.scripted import Scripted


class Faulty(Scripted):
    async def load(self, config):
        while (config.model / "still-loading").exists():  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        return self.limits

    async def step(self, batch, slots):
        results = await super().step(batch, slots)
        if "hang" in self.prompts:
            await Worker().run(threading.Event().wait)
        if "die" in self.prompts:
            raise BackendError("the worker exited")
        return results


if __name__ == "__main__":
    loading.create_backend = lambda settings: ("faulty", Faulty(Path(settings.model), "a", delay=0.01))
    cli.main()
