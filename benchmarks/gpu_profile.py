"""Shows where the torch backend's time goes on an NVIDIA GPU, kernel by kernel, in a few layers of a real shape."""

import argparse
import asyncio
import logging
import time
from pathlib import Path

import numpy as np
import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from slotserve.backends import LoadConfig
from slotserve.backends.machine.threads import Worker
from slotserve.backends.torch import TorchBackend
from slotserve.backends.torch.options import TorchOptions
from slotserve.sampling import SamplingParams
from slotserve.server.bench.workloads import Workload
from slotserve.server.contract.rig import complete
from slotserve.server.engine import Engine, Job

from .shapes import SHAPES, random_checkpoint, shrunk

LAYERS = 4
KERNELS_SHOWN = 15
LOADS = [
    Workload("one stream", 1, 1, prompt_tokens=16, output_tokens=64),
    Workload("256 streams", 256, 256, prompt_tokens=16, output_tokens=32),
    Workload("a long prompt", 1, 1, prompt_tokens=32_000, output_tokens=1),
]
TINY_LOADS = [Workload("two streams", 2, 2, prompt_tokens=8, output_tokens=4)]


class ProfiledBackend(TorchBackend):
    """torch's profiler follows the thread that starts it, so this shows the device thread."""

    def create_worker(self) -> Worker:
        self.device_thread = super().create_worker()
        return self.device_thread


async def profile_model(folder: Path, device: str, loads: list[Workload]) -> None:
    backend = ProfiledBackend(TorchOptions(device=device))
    try:
        engine = Engine(backend, await backend.load(LoadConfig(model=folder)), frozenset())
        running = asyncio.create_task(engine.run())
        for seed, load in enumerate(loads):
            prompts = np.random.default_rng(seed).integers(1000, size=(load.clients, load.prompt_tokens)).tolist()
            params = SamplingParams(max_tokens=load.output_tokens, temperature=0.8, top_p=0.95)
            profiler = profile(activities=[ProfilerActivity.CUDA if device == "cuda" else ProfilerActivity.CPU])
            await backend.device_thread.run(profiler.start)
            start = time.perf_counter()
            await asyncio.gather(*(complete(engine, Job(prompt, params)) for prompt in prompts))
            seconds = time.perf_counter() - start
            await backend.device_thread.run(profiler.stop)
            show(load.name, profiler, device, seconds)
        running.cancel()
        await asyncio.gather(running, return_exceptions=True)
    finally:
        await backend.close()


def show(name: str, profiler: profile, device: str, seconds: float) -> None:
    kind = DeviceType.CUDA if device == "cuda" else DeviceType.CPU
    kernels = [
        (event.self_device_time_total or event.self_cpu_time_total, event.count, event.key)
        for event in profiler.key_averages()
        if event.device_type == kind
    ]
    busy = sum(microseconds for microseconds, _, _ in kernels)
    print(f"  {name}: {1000 * seconds:.0f} ms, of which kernels took {busy / 1000:.0f}")
    for microseconds, count, kernel in sorted(kernels, reverse=True)[:KERNELS_SHOWN]:
        print(f"    {microseconds / busy:6.1%} {count:6} x {microseconds / count:8.1f} us  {kernel[:100]}", flush=True)


def bandwidth() -> float:
    """Bytes a second, which over a model's size bounds the rate of one stream."""
    from triton.testing import do_bench

    source, target = torch.randn(2, 2**28, device="cuda")
    return float(2 * source.nbytes / do_bench(lambda: target.copy_(source), return_mode="median") * 1000)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="+", choices=list(SHAPES))
    parser.add_argument("--tiny", action="store_true", help="try this script out on the CPU; the figures mean nothing")
    flags = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(levelname)s %(message)s")
    if not flags.tiny:
        print(f"memory bandwidth: {bandwidth() / 1e9:.0f} GB/s")
    for shape in flags.shapes:
        config = shrunk(SHAPES[shape]) if flags.tiny else SHAPES[shape] | {"num_hidden_layers": LAYERS}
        print(f"{shape}, with {config['num_hidden_layers']} layer(s) and sampling", flush=True)
        with random_checkpoint(config) as folder:
            asyncio.run(profile_model(folder, "cpu" if flags.tiny else "cuda", TINY_LOADS if flags.tiny else LOADS))


if __name__ == "__main__":
    main()
