"""What a slower pool does to throughput and the time between tokens, on simulated devices behind vllm-router."""

import argparse
import asyncio
import itertools
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import aiohttp
import numpy as np
import uvloop
import yaml
from numpy.typing import NDArray

from slotserve.backends import Batch, Limits, LoadConfig, SlotResult
from slotserve.sampling import HostSlots

from .servers import free_port, slotserve
from .tiny_model import save_tiny_model
from .zero_cost import ZeroCost, serve

_DEVICE = "UNEQUAL_POOLS_DEVICE"  # the variable that holds a `Device`, and so makes this program a worker
_VALUES = Path(__file__).parents[1] / "deploy/chart/values.yaml"
_ROUTES = {
    "chat": ("/v1/chat/completions", "max_tokens"),
    "completions": ("/v1/completions", "max_tokens"),
    "responses": ("/v1/responses", "max_output_tokens"),
    "messages": ("/v1/messages", "max_tokens"),
}


class Device(NamedTuple):
    step_ms: float
    row_ms: float  # more, for each sequence

    def seconds(self, rows: int) -> float:
        return (self.step_ms + self.row_ms * rows) / 1000


class Sleeping(ZeroCost):
    """Like an accelerator, it has its next step queued, so a busy host does not slow it."""

    def __init__(self, device: Device) -> None:
        super().__init__()
        self._device = device
        self._free_at = 0.0

    async def load(self, config: LoadConfig) -> Limits:
        return replace(await super().load(config), steps_in_flight=2)

    async def step(self, batch: Batch, slots: HostSlots) -> Sequence[SlotResult]:
        self._free_at = max(self._free_at, time.monotonic()) + self._device.seconds(len(batch.slots))
        await asyncio.sleep(self._free_at - time.monotonic())
        return self.results(batch, slots)


@dataclass
class Load:
    """Sends streams, and keeps the times of their chunks."""

    session: aiohttp.ClientSession
    flags: argparse.Namespace
    draws: random.Random
    gaps: list[float] = field(default_factory=list)
    waits: list[float] = field(default_factory=list)  # for a first chunk
    errors: int = 0

    async def stream(self, seed: float) -> None:
        draws = random.Random(seed)
        path, length_field = _ROUTES[self.flags.route]
        text = "All begin alike. " * self.flags.shared_sentences + draws.randbytes(16).hex()
        inputs = {"completions": {"prompt": text}, "responses": {"input": text}}
        body = inputs.get(self.flags.route, {"messages": [{"role": "user", "content": text}]})
        length = round(self.flags.tokens * draws.uniform(0.5, 1.5))
        times = [time.monotonic()]
        async with self.session.post(path, json={**body, length_field: length, "stream": True}) as response:
            failed = response.status != 200
            async for chunk in response.content.iter_any():
                failed |= b'"error":{' in chunk
                if len(times) == 1:
                    self.waits.append(time.monotonic() - times[0])
                times.append(time.monotonic())
        self.errors += failed
        self.gaps += np.diff(times[1:]).tolist()

    async def saturate(self, clients: int, workers: Sequence[str]) -> NDArray[np.float64]:
        """Each worker's tokens a second, while that many clients each keep a stream open."""

        async def client() -> None:
            while True:
                await self.stream(self.draws.random())

        tasks = [asyncio.create_task(client()) for _ in range(clients)]
        await asyncio.sleep(self.flags.warm_up)
        start, before = time.monotonic(), await asyncio.to_thread(_counts, workers)
        await asyncio.sleep(self.flags.seconds)
        end, after = time.monotonic(), await asyncio.to_thread(_counts, workers)
        for task in tasks:
            task.cancel()
        self.errors += sum(isinstance(one, Exception) for one in await asyncio.gather(*tasks, return_exceptions=True))
        return (after - before) / (end - start)

    async def trickle(self, rate: float, workers: Sequence[str]) -> NDArray[np.float64]:
        """Each worker's tokens, from requests that arrive at random, `rate` a second."""
        before = await asyncio.to_thread(_counts, workers)
        arrivals = itertools.accumulate(self.draws.expovariate(rate) for _ in itertools.count())
        times = itertools.takewhile(lambda at: at < self.flags.seconds, arrivals)
        await asyncio.gather(*(self._later(at, self.draws.random()) for at in times))
        return await asyncio.to_thread(_counts, workers) - before

    async def _later(self, delay: float, seed: float) -> None:
        await asyncio.sleep(delay)
        await self.stream(seed)


def _counts(workers: Sequence[str], name: bytes = b"vllm:generation_tokens_total") -> NDArray[np.float64]:
    counts = []
    for url in workers:
        with urllib.request.urlopen(f"{url}/metrics") as response:
            counts += [float(line.split()[-1]) for line in response if line.startswith(name)]
    return np.array(counts)


@contextmanager
def _router(workers: Sequence[str], more_flags: Sequence[str]) -> Iterator[str]:
    flags = [f"--{name}={value}" for name, value in yaml.safe_load(_VALUES.read_text())["router"]["flags"].items()]
    port = free_port()
    flags += ["--host=127.0.0.1", f"--port={port}", "--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}"]
    command = [sys.executable, "-m", "vllm_router.launch_router", *flags, *more_flags, "--worker-urls", *workers]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            while not _listens(port):
                if process.poll() is not None:
                    sys.exit(Path(log.name).read_text())
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def _listens(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def _fleet(model: Path, devices: Sequence[Device], has_target: bool, flags: argparse.Namespace) -> Iterator[list[str]]:
    """The fleet's address, and then each worker's."""
    arguments = [str(model), f"--max-num-seqs={flags.slots}", "--no-access-log"]
    arguments += [f"--target-itl-ms={flags.target_ms}"] * has_target
    with ExitStack() as stack:
        workers = []
        for device in devices:
            os.environ[_DEVICE] = json.dumps(device)
            workers.append(stack.enter_context(slotserve(*arguments, command=("-m", "benchmarks.unequal_pools"))).url)
        url = stack.enter_context(_router(workers, flags.router_flag))
        if flags.relay:
            url = stack.enter_context(slotserve(url, command=("-m", "slotserve.server", "relay"))).url
        yield [url, *workers]


async def _measure(url: str, workers: Sequence[str], fast: Device, flags: argparse.Namespace) -> tuple[float, float]:
    """The saturated fleet's tokens a second, and the 95th percentile of the time between tokens below saturation."""
    slots = flags.slots * flags.fast_workers
    capacity = slots / fast.seconds(flags.slots) / flags.tokens  # requests a second
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        light, heavy = (Load(session, flags, random.Random(flags.seed)) for _ in range(2))
        tokens = await light.trickle(flags.light_load * capacity, workers)
        rates = await heavy.saturate(round(flags.heavy_load * slots), workers)
    p95 = 1000 * float(np.percentile(light.gaps, 95))
    for name, load, figure, counts in (
        ("light", light, f"{p95:.1f} ms between tokens at p95", tokens),
        ("saturated", heavy, f"{sum(rates):.0f} tokens a second", rates),
    ):
        slow_share = sum(counts[: -flags.fast_workers]) / sum(counts)
        waits = f"first token {np.median(load.waits):.2f} s, at p95 {np.percentile(load.waits, 95):.2f} s"
        print(f"  {name}: {figure}; {slow_share:.1%} from the slow pool; {waits}; {load.errors} errors", flush=True)
    return sum(rates), p95


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step-ms", type=float, default=20.0, help="a fast device's time for a step")
    parser.add_argument("--row-ms", type=float, default=0.25, help="and more for each sequence in it")
    parser.add_argument("--slowdown", type=float, default=5.0, help="of the slow pool")
    parser.add_argument("--target-ms", type=float, default=40.0)
    parser.add_argument("--fast-workers", type=int, default=1)
    parser.add_argument("--slow-workers", type=int, default=1)
    parser.add_argument("--slots", type=int, default=16, help="on each worker")
    parser.add_argument("--tokens", type=int, default=60, help="in a reply, give or take a half")
    parser.add_argument("--light-load", type=float, default=0.6, help="as a share of the fast pool's capacity")
    parser.add_argument("--heavy-load", type=float, default=3.0, help="clients for each of the fast pool's slots")
    parser.add_argument("--seconds", type=float, default=18.0, help="that each load is measured for")
    parser.add_argument("--warm-up", type=float, default=5.0, help="seconds of saturation before that")
    parser.add_argument("--route", choices=_ROUTES, default="chat")
    parser.add_argument("--shared-sentences", type=int, default=0, help="that all prompts begin with")
    parser.add_argument("--router-flag", action="append", default=[], help="over the chart's: --router-flag=--policy=X")
    parser.add_argument("--relay", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--control", action=argparse.BooleanOptionalAction, default=True, help="also with no target")
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    if min(flags.fast_workers, flags.slots, flags.tokens, flags.light_load, flags.heavy_load, flags.seconds) <= 0:
        parser.error("the fast pool, the replies, the loads and --seconds must be above 0")

    fast = Device(flags.step_ms, flags.row_ms)
    alone = [fast] * flags.fast_workers
    both = [Device(*(flags.slowdown * ms for ms in fast))] * flags.slow_workers + alone
    fleets = [("the fast pool", alone, True), ("both pools", both, True), ("both, with no target", both, False)]
    results = []
    with tempfile.TemporaryDirectory() as folder:
        save_tiny_model(Path(folder))
        for name, devices, has_target in fleets[: 2 + flags.control]:
            print(name)
            with _fleet(Path(folder), devices, has_target, flags) as (url, *workers):
                results.append(uvloop.run(_measure(url, workers, fast, flags)))
                if has_target:
                    print("  declines, by worker:", *_counts(workers, b"slotserve:declined_requests_total").astype(int))
            if len(results) > 1:
                throughput, p95 = np.divide(results[-1], results[0])
                print(f"  against the fast pool: throughput x{throughput:.2f}, time between tokens x{p95:.2f}")


if __name__ == "__main__":
    if _DEVICE in os.environ:
        serve(Sleeping(Device(*json.loads(os.environ[_DEVICE]))))
    else:
        main()
