"""Measures slotserve and its peers back to back, interleaved, and reports medians and ratios."""

import argparse
import asyncio
import json
import secrets
import shlex
import statistics
import subprocess
from collections import defaultdict
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from slotserve.backends.machine import host
from slotserve.backends.model.families import read_architecture
from slotserve.server.bench.load import measure
from slotserve.server.bench.workloads import WORKLOADS, Workload, make_prompts
from slotserve.server.service.hub import resolve_model

from .chart import draw
from .limits import best_rate, measure_hardware
from .servers import answering, slotserve
from .shapes import SHAPES, random_checkpoint

US = "slotserve"
Results = dict[str, list[dict[str, Any]]]  # by contender, one for each repeat


def rate(workload: str, result: dict[str, Any]) -> float:
    return float(result["prompt_tok_s" if workload == "prefill" else "output_tok_s"])


def time_in_process(command: str, workload: Workload, seed: int) -> dict[str, Any]:
    task = json.dumps({"prompts": make_prompts(workload, seed), "output_tokens": workload.output_tokens})
    output = subprocess.run(shlex.split(command), input=task, stdout=subprocess.PIPE, text=True, check=True).stdout
    return dict(json.loads(output))


def shortened(workload: Workload) -> Workload:
    """One request from each client, and half of `batch`'s tokens."""
    workload = replace(workload, requests=workload.clients)
    return replace(workload, prompt_tokens=64, output_tokens=64) if workload.name == "batch" else workload


def llama_arguments(model: Path, workload: Workload) -> list[str]:
    """A slot for each client and no more, since each takes its memory at once. It saves no prompts on the side."""
    context = workload.shared_tokens + workload.prompt_tokens + workload.output_tokens + 64
    slots = ["--parallel", str(workload.clients), "--ctx-size", str(workload.clients * context), "--cache-ram", "0"]
    return ["--model", str(model), "--threads", str(host.usable_cores()), *slots]


def run(urls: dict[str, str], timers: dict[str, str], workload: Workload, repeats: int) -> Results:
    results: Results = defaultdict(list)
    contenders = [*urls, *(timers if workload.clients == 1 else ())]
    for repeat in range(repeats):
        seed = secrets.randbelow(10**6)  # so that no prefix cache holds the prompts
        for contender in contenders[:: -1 if repeat % 2 else 1]:
            if contender in urls:
                results[contender].append(asyncio.run(measure(urls[contender], workload, seed=seed)))
            else:
                results[contender].append(time_in_process(timers[contender], workload, seed))
    return results


def report(name: str, results: Results, limit: float) -> dict[str, float]:
    """Prints each contender's median rate, and gives them."""
    rates = {who: [rate(name, result) for result in runs] for who, runs in results.items()}
    medians = {who: statistics.median(each) for who, each in rates.items()}
    best_peer = max((value for who, value in medians.items() if who != US), default=0)
    print(f"{name}: limit {limit:.0f}" + (f", {medians[US] / best_peer:.2f}x the best peer" if best_peer else ""))
    for who, value in medians.items():
        gaps = [result["itl_p99_ms"] for result in results[who] if result.get("itl_p99_ms")]
        tail = f"   p99 gap {statistics.median(gaps):.0f} ms" if gaps else ""
        spread = f"{min(rates[who]):.1f} to {max(rates[who]):.1f}"
        print(f"  {who:12}{value:8.1f} ({spread})   {value / limit:4.0%} of the limit{tail}", flush=True)
    return medians


def bytes_per_weight(path: Path, weights: int, flags: str) -> float:
    if path.is_file():
        return path.stat().st_size / weights
    return 1 if "int8" in flags else 4.5 / 8 if "int4" in flags else 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help=f"or random weights in one of these shapes: {', '.join(SHAPES)}")
    parser.add_argument("--flags", default="", help="for `slotserve serve`, as one string")
    parser.add_argument("--llama-server", metavar="COMMAND", help="started on MODEL, which is then a GGUF file")
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=URL", help="a server that is running")
    parser.add_argument("--timer", action="append", default=[], metavar="NAME=COMMAND", help="a one-client peer")
    parser.add_argument("--workload", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--short", action="store_true", help=shortened.__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the rates in")
    flags = parser.parse_args()
    with random_checkpoint(SHAPES[flags.model]) if flags.model in SHAPES else nullcontext(flags.model) as source:
        compare(str(source), flags)


def compare(source: str, flags: argparse.Namespace) -> None:
    peers, timers = (dict(entry.split("=", 1) for entry in entries) for entries in (flags.peer, flags.timer))

    path = resolve_model(source)
    hardware, model = measure_hardware(), read_architecture(path)
    weight_bytes = bytes_per_weight(path, model.weights_per_token, flags.flags)
    print(f"memory {hardware.bytes_per_second / 1e9:.0f} GB/s, float32 {hardware.flops / 1e9:.0f} GFLOP/s")
    rates = {}
    with slotserve(source, "--speculative=off", *shlex.split(flags.flags)) as server:
        for name in flags.workload:
            workload = shortened(WORKLOADS[name]) if flags.short else WORKLOADS[name]
            urls = {US: server.url, **peers}
            with ExitStack() as stack:
                if flags.llama_server:
                    command = [*shlex.split(flags.llama_server), *llama_arguments(path, workload)]
                    urls["llama.cpp"] = stack.enter_context(answering(command)).url
                results = run(urls, timers, workload, flags.repeats)
            rates[name] = report(name, results, best_rate(workload, model, hardware, weight_bytes))
    if flags.chart:
        flags.chart.write_text(draw(rates, f"{flags.model.rpartition('/')[2]}, {host.usable_cores()} cores", US))


if __name__ == "__main__":
    main()
