"""How busy the server keeps a simulated device, with one step in flight and with two."""

import argparse
import asyncio
import itertools
import json
import math
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import uvloop

from slotserve.backends import Batch, Limits, LoadConfig, SlotResult
from slotserve.backends.machine.threads import Worker
from slotserve.sampling import HostSlots
from slotserve.server.settings import SMALL_MODEL

from .overhead import measure
from .servers import slotserve
from .zero_cost import ZeroCost, serve

_SIMULATION = "BUSY_DEVICE"  # the variable that holds a `Simulation`, and so makes this program the server


class Simulation(NamedTuple):
    step_ms: float
    launch_ms: float
    log: str  # a file, for each step's start, end and number of sequences


class SimulatedDevice(ZeroCost):
    """Works through a queue of steps, each for a fixed time. It has `StepBackend`'s two threads, and their waits."""

    honours = ZeroCost.honours | {"async_scheduling"}

    def __init__(self, simulation: Simulation) -> None:
        super().__init__()
        self._simulation = simulation
        self._worker = Worker()
        self._waiter = Worker("slotserve-results")
        self._steps: list[tuple[float, float, int]] = []
        self._free_at = 0.0

    async def load(self, config: LoadConfig) -> Limits:
        self._overlaps = config.async_scheduling is not False
        return replace(await super().load(config), steps_in_flight=2 if self._overlaps else 1)

    async def step(self, batch: Batch, slots: HostSlots) -> Sequence[SlotResult]:
        if self._overlaps:
            return await self._waiter.run(await self._worker.run(lambda: self._launch(batch, slots)))
        return await self._worker.run(lambda: self._launch(batch, slots)())

    async def close(self) -> None:
        await asyncio.to_thread(Path(self._simulation.log).write_text, json.dumps(self._steps))

    def _launch(self, batch: Batch, slots: HostSlots) -> Callable[[], Sequence[SlotResult]]:
        prepared = time.thread_time() + self._simulation.launch_ms / 1000
        while time.thread_time() < prepared:  # Python's part of a launch, which holds the GIL
            pass
        start = max(time.monotonic(), self._free_at)
        self._free_at = end = start + self._simulation.step_ms / 1000
        self._steps.append((start, end, len(batch.slots)))

        def finish() -> Sequence[SlotResult]:
            time.sleep(max(end - time.monotonic(), 0))
            return self.results(batch, slots)

        return finish


def busy_share(steps: list[list[float]], streams: int) -> tuple[float, int]:
    """The device's busy share of the longest run of steps that each held every stream, and that run's length."""
    runs = [list(run) for full, run in itertools.groupby(steps, lambda step: step[2] == streams) if full]
    if not runs:
        raise SystemExit("no step held every stream; raise --tokens")
    run = max(runs, key=len)
    return math.fsum(end - start for start, end, _ in run) / (run[-1][1] - run[0][0]), len(run)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMALL_MODEL, help="for its tokenizer and chat template")
    parser.add_argument("--streams", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=500, help="in each reply")
    parser.add_argument("--step-ms", type=float, default=10.0, help="the device's time for a step")
    parser.add_argument("--launch-ms", type=float, default=0.5, help="the host's time to launch one")
    flags = parser.parse_args()
    if min(flags.streams, flags.tokens, flags.step_ms) <= 0:
        parser.error("--streams, --tokens and --step-ms must be above 0")

    sizes = [f"--max-num-seqs={flags.streams}", f"--max-queue={flags.streams}", f"--max-model-len={flags.tokens + 512}"]
    for name, flag in (("one step in flight", "--no-async-scheduling"), ("two steps in flight", "--async-scheduling")):
        with tempfile.NamedTemporaryFile() as log:
            os.environ[_SIMULATION] = json.dumps(Simulation(flags.step_ms, flags.launch_ms, log.name))
            with slotserve(flags.model, flag, *sizes, command=("-m", "benchmarks.busy_device")) as server:
                run = uvloop.run(measure(server.url, flags.streams, flags.tokens))
            share, steps = busy_share(json.load(log), flags.streams)
        print(f"{name}: device {share:.1%} busy over {steps} full steps   {run}", flush=True)


if __name__ == "__main__":
    if _SIMULATION in os.environ:
        serve(SimulatedDevice(Simulation(*json.loads(os.environ[_SIMULATION]))))
    else:
        main()
