"""Measures slotserve and its peers back to back, interleaved, and reports medians and ratios."""

import argparse
import asyncio
import json
import secrets
import shlex
import statistics
import subprocess
from collections import defaultdict
from pathlib import Path
from typing import Any

from slotserve.backends.machine import host
from slotserve.backends.model.families import read_architecture
from slotserve.server.bench.load import measure
from slotserve.server.bench.workloads import WORKLOADS, Workload, make_prompts
from slotserve.server.service.hub import resolve_model

from .chart import draw
from .limits import best_rate, measure_hardware
from .servers import slotserve

US = "slotserve"
Results = dict[str, dict[str, list[dict[str, Any]]]]  # by workload, by contender, one for each repeat


def rate(workload: str, result: dict[str, Any]) -> float:
    return float(result["prompt_tok_s" if workload == "prefill" else "output_tok_s"])


def time_in_process(command: str, workload: Workload, seed: int) -> dict[str, Any]:
    task = json.dumps({"prompts": make_prompts(workload, seed), "output_tokens": workload.output_tokens})
    output = subprocess.run(shlex.split(command), input=task, stdout=subprocess.PIPE, text=True, check=True).stdout
    return dict(json.loads(output))


def run(urls: dict[str, str], timers: dict[str, str], workloads: list[str], repeats: int) -> Results:
    results: Results = {name: defaultdict(list) for name in workloads}
    for repeat in range(repeats):
        seed = secrets.randbelow(10**6)  # so that no prefix cache holds the prompts
        for name in workloads:
            workload = WORKLOADS[name]
            contenders = [*urls, *(timers if workload.clients == 1 else ())]
            for contender in contenders[:: -1 if repeat % 2 else 1]:
                if contender in urls:
                    result = asyncio.run(measure(urls[contender], workload, seed=seed))
                else:
                    result = time_in_process(timers[contender], workload, seed)
                results[name][contender].append(result)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--flags", default="", help="for `slotserve serve`, as one string")
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=URL", help="a server that is running")
    parser.add_argument("--timer", action="append", default=[], metavar="NAME=COMMAND", help="a one-client peer")
    parser.add_argument("--workload", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the rates in")
    flags = parser.parse_args()
    peers, timers = (dict(entry.split("=", 1) for entry in entries) for entries in (flags.peer, flags.timer))

    hardware, model = measure_hardware(), read_architecture(resolve_model(flags.model))
    print(f"memory {hardware.bytes_per_second / 1e9:.0f} GB/s, float32 {hardware.flops / 1e9:.0f} GFLOP/s")
    with slotserve(flags.model, "--speculative=off", *shlex.split(flags.flags)) as server:
        results = run({US: server.url, **peers}, timers, flags.workload, flags.repeats)

    weight_bytes = 1 if "int8" in flags.flags else 2
    rates = {
        name: {who: statistics.median(rate(name, result) for result in runs) for who, runs in by_contender.items()}
        for name, by_contender in results.items()
    }
    for name, own in rates.items():
        limit = best_rate(WORKLOADS[name], model, hardware, weight_bytes)
        best_peer = max((value for who, value in own.items() if who != US), default=0)
        print(f"{name}: limit {limit:.0f}" + (f", {own[US] / best_peer:.2f}x the best peer" if best_peer else ""))
        for who, value in own.items():
            gaps = [result["itl_p99_ms"] for result in results[name][who] if result.get("itl_p99_ms")]
            tail = f"   p99 gap {statistics.median(gaps):.0f} ms" if gaps else ""
            print(f"  {who:12}{value:8.1f}   {value / limit:4.0%} of the limit{tail}")
    if flags.chart:
        title = f"{flags.model.rpartition('/')[2]}, {8 * weight_bytes}-bit weights, {host.usable_cores()} cores"
        flags.chart.write_text(draw(rates, title, US))


if __name__ == "__main__":
    main()
