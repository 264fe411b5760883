"""Measures the torch backend on an NVIDIA GPU, over HTTP, with random weights in a real model's shape."""

import argparse
import asyncio
import secrets
import statistics
from dataclasses import replace
from pathlib import Path

from slotserve.server.bench.load import measure
from slotserve.server.bench.workloads import WORKLOADS, Workload

from .behaviour import SAMPLED
from .servers import Running, slotserve
from .shapes import SHAPES, random_checkpoint, shrunk
from .wire import scrape

MODES = {"default": [], "eager": ["--backend-option=cuda_graphs=false"], "portable": ["--backend-option=triton=false"]}
LOSSY_MODES = {  # run only when named
    "int8": ["--quantization=int8"],
    "int4": ["--quantization=int4"],
    "fp8-cache": ["--backend-option=kv_dtype=fp8"],
}
CROWDS = [Workload(f"{count}-clients", count, 2 * count, prompt_tokens=128, output_tokens=128) for count in (64, 256)]
LONG = Workload("long", clients=1, requests=1, prompt_tokens=32_000, output_tokens=32)
GREEDY = {workload.name: workload for workload in (*WORKLOADS.values(), *CROWDS, LONG)}
RUNS = [*GREEDY, "single-sampled", "256-clients-sampled"]


def report(server: Running, name: str, repeats: int, tiny: bool) -> None:
    workload = GREEDY[name.removesuffix("-sampled")]
    if tiny:
        workload = replace(workload, clients=2, requests=2, prompt_tokens=40, output_tokens=4, shared_tokens=0)
    body = SAMPLED if name.endswith("-sampled") else {}
    before = scrape(server.url)
    runs = [
        asyncio.run(measure(server.url, workload, seed=secrets.randbelow(10**6), extra_body=body))
        for _ in range(repeats)
    ]
    after = scrape(server.url)
    steps, inside, between = (
        after[key] - before[key]
        for key in ("slotserve:steps_total", "slotserve:step_seconds_total", "slotserve:step_gap_seconds_total")
    )
    rates = [run["prompt_tok_s" if name == "prefill" else "output_tok_s"] for run in runs]
    prompt_tokens = runs[-1]["prompt_tokens"] / workload.requests
    if name == "long":
        rates = [1000 * prompt_tokens / run["ttft_p50_ms"] for run in runs]
    print(
        f"  {name:20}{statistics.median(rates):7.0f} tokens/s ({min(rates):.0f} to {max(rates):.0f});",
        f"prompts of {prompt_tokens:.0f}, first token in {runs[-1]['ttft_p50_ms']} ms,",
        f"then every {runs[-1]['itl_p50_ms']} ms;",
        f"steps of {1000 * inside / steps:.2f} ms with {1000 * between / steps:.2f} ms between",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=list(SHAPES))
    parser.add_argument("--mode", nargs="+", choices=[*MODES, *LOSSY_MODES], default=list(MODES))
    parser.add_argument("--workload", nargs="+", choices=RUNS, default=RUNS)
    parser.add_argument("--repeats", type=int, default=3, help="of the default mode; the slower ones run once")
    parser.add_argument("--server-log", type=Path, help="where to keep the last server's log")
    parser.add_argument("--tiny", action="store_true", help="try this script out on the CPU; the figures mean nothing")
    flags = parser.parse_args()
    device = f"--backend-option=device={'cpu' if flags.tiny else 'cuda'}"
    with random_checkpoint(shrunk(SHAPES[flags.shape]) if flags.tiny else SHAPES[flags.shape]) as folder:
        for mode in flags.mode:
            settings = (MODES | LOSSY_MODES)[mode]
            with slotserve(str(folder), "--backend=torch", device, *settings, log=flags.server_log) as server:
                print(f"{mode}: ready in {server.ready_seconds:.1f} s", flush=True)
                for name in flags.workload:
                    report(server, name, flags.repeats if mode == "default" else 1, flags.tiny)


if __name__ == "__main__":
    main()
