"""How slotserve's rate holds up: under sampling, contention, many clients, long contexts and speculation."""

import argparse
import asyncio
import json
import os
import secrets
import shlex
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from slotserve.server.bench.load import measure
from slotserve.server.bench.workloads import WORKLOADS, Workload

from .servers import Running, slotserve
from .wire import scrape

BATCH = replace(WORKLOADS["batch"], requests=16)
SAMPLED = {
    "temperature": 0.8,
    "top_p": 0.95,
    "repetition_penalty": 1.1,
    "frequency_penalty": 0.2,
    "presence_penalty": 0.2,
}
PASSAGE = (
    "The harbour master counted the boats at dawn, then wrote each name in a green book that had belonged to his aunt. "
    "By noon the wind had turned, and the smaller crews came home with their nets half empty. Nobody complained, since "
    "the market paid well that spring, and the new road had brought buyers from three valleys away. In the evening he "
    "locked the office, fed the grey cat, and walked up the hill to watch the lighthouse begin its slow turning."
)


def run(server: Running, workload: Workload, **options: Any) -> dict[str, Any]:
    return asyncio.run(measure(server.url, workload, seed=secrets.randbelow(10**6), **options))


def ratio(name: str, base: Callable[[], float], other: Callable[[], float], repeats: int) -> None:
    """The median over pairs, each taken back to back and in alternating order."""
    pairs = [(base(), other()) if repeat % 2 else (other(), base())[::-1] for repeat in range(repeats)]
    rates = [statistics.median(side) for side in zip(*pairs, strict=True)]
    print(
        f"{name}: {statistics.median(b / a for a, b in pairs):.3f}x ({rates[1]:.0f} against {rates[0]:.0f} tokens/s)",
        flush=True,
    )


def start_up(serve: Callable[..., Any], repeats: int) -> None:
    runs = []
    for _ in range(repeats):
        with serve() as server:
            run(server, replace(WORKLOADS["single"], requests=1))
            runs.append((server.ready_seconds, server.memory_mb()))
    print(
        "ready in {:.2f} s; {:.0f} MB resident after a request".format(*map(statistics.median, zip(*runs, strict=True)))
    )


def sampling(serve: Callable[..., Any], repeats: int) -> None:
    with serve() as server:
        ratio(
            "sampled",
            lambda: run(server, BATCH)["output_tok_s"],
            lambda: run(server, BATCH, extra_body=SAMPLED)["output_tok_s"],
            repeats,
        )
        metrics = scrape(server.url)
    steps = metrics["slotserve:steps_total"]
    gap, step = (1000 * metrics[f"slotserve:step_{name}_total"] / steps for name in ("gap_seconds", "seconds"))
    print(f"between steps: {gap:.2f} ms, beside steps of {step:.1f} ms")


def contention(serve: Callable[..., Any], repeats: int) -> None:
    def crowded(workload: Workload) -> float:
        spin = "import time\nend = time.time() + 300\nwhile time.time() < end: pass"
        with subprocess.Popen([sys.executable, "-c", spin]) as busy:
            try:
                os.sched_setaffinity(busy.pid, [max(os.sched_getaffinity(0))])
                return float(run(server, workload)["output_tok_s"])
            finally:
                busy.kill()

    with serve() as server:
        for one in (replace(WORKLOADS["single"], requests=1), BATCH):
            ratio(
                f"{one.name} beside a busy process",
                lambda one=one: run(server, one)["output_tok_s"],
                lambda one=one: crowded(one),
                repeats,
            )


def scaling(serve: Callable[..., Any], repeats: int) -> None:
    with serve() as server:
        for clients in (1, 2, 4, 8, 16, 32, 64):
            result = run(server, Workload("clients", clients, clients, prompt_tokens=64, output_tokens=64))
            print(
                f"{clients} clients: {result['output_tok_s']:.0f} tokens/s, median gap {result['itl_p50_ms']:.0f} ms",
                flush=True,
            )
        for context in (100, 1000, 2000, 4000, 8000):
            result = run(server, Workload("context", 1, 1, prompt_tokens=context, output_tokens=32))
            reading = 1000 * result["prompt_tokens"] / result["ttft_p50_ms"]
            print(
                f"{context} tokens of context: prompt {reading:.0f}, output {1000 / result['itl_p50_ms']:.0f} tokens/s",
                flush=True,
            )


def speculation(serve: Callable[..., Any], repeats: int) -> None:
    def stream_rate(server: Running, content: str, **body: Any) -> float:
        body |= {
            "messages": [{"role": "user", "content": content}],
            "cache_salt": secrets.token_hex(8),
            "max_tokens": 96,
        }
        start = time.perf_counter()
        with urllib.request.urlopen(f"{server.url}/v1/chat/completions", json.dumps(body).encode()) as response:
            return float(json.load(response)["usage"]["completion_tokens"] / (time.perf_counter() - start))

    with serve() as off, serve("--speculative=ngram") as on:
        quote = f"Repeat the following text exactly, word for word:\n\n{PASSAGE}"
        fresh = {"temperature": 1.0, "seed": 1, "ignore_eos": True, "frequency_penalty": 0.5}
        ratio(
            "quoting",
            lambda: stream_rate(off, quote, temperature=0),
            lambda: stream_rate(on, quote, temperature=0),
            repeats,
        )
        ratio(
            "new text",
            lambda: stream_rate(off, "Tell a story.", **fresh),
            lambda: stream_rate(on, "Tell a story.", **fresh),
            3 * repeats,
        )
        ratio("batch", lambda: run(off, BATCH)["output_tok_s"], lambda: run(on, BATCH)["output_tok_s"], repeats)


def window(serve: Callable[..., Any], repeats: int) -> None:
    with serve("--attention-window=124", "--sink-tokens=4", "--kv-cache-tokens=128") as server:
        body = json.dumps({"prompt": PASSAGE, "max_tokens": 1280, "ignore_eos": True, "stream": True}).encode()
        with urllib.request.urlopen(f"{server.url}/v1/completions", body) as response:
            memory = [server.memory_mb() for number, _ in enumerate(response, 1) if number % 500 == 0]
    print("a stream of ten times its cache, resident MB along the way:", *(f"{value:.1f}" for value in memory))


def main() -> None:
    studies = {study.__name__: study for study in (start_up, sampling, contention, scaling, speculation, window)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--flags", default="", help="for `slotserve serve`, as one string")
    parser.add_argument("--study", nargs="+", choices=list(studies), default=list(studies))
    parser.add_argument("--repeats", type=int, default=3)
    flags = parser.parse_args()
    for name in flags.study:
        studies[name](
            lambda *more: slotserve(flags.model, "--speculative=off", *shlex.split(flags.flags), *more), flags.repeats
        )


if __name__ == "__main__":
    main()
