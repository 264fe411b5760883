"""How many tokens a second the server streams on one core, when the backend costs nothing. Linux only."""

import argparse
import asyncio
import os
import secrets
import statistics
import sys
import time
from dataclasses import dataclass
from urllib.parse import urlsplit

import uvloop

from slotserve.server.settings import SMALL_MODEL

from .servers import slotserve
from .wire import Response, post, scrape
from .zero_cost import PASSAGE

PATIENCE_SECONDS = 300


class Collector(asyncio.Protocol):
    """Only keeps the bytes. They are parsed once the clock has stopped."""

    def __init__(self) -> None:
        self._received = bytearray()
        self.reply: asyncio.Future[bytearray] = asyncio.get_running_loop().create_future()

    def data_received(self, data: bytes) -> None:
        self._received += data

    def connection_lost(self, _error: Exception | None) -> None:
        if not self.reply.done():
            self.reply.set_result(self._received)


@dataclass(frozen=True)
class Run:
    tokens: int
    chunks: int
    steps: float
    seconds: float
    server_cpu_seconds: float
    client_cpu_seconds: float

    def __str__(self) -> str:
        return (
            f"{self.tokens / self.seconds:,.0f} tok/s   {self.tokens / self.server_cpu_seconds:,.0f} tok/CPU-s   "
            f"{self.tokens / self.chunks:.2f} tok/chunk   {self.tokens / self.steps:.0f} tok/step   "
            f"server {self.server_cpu_seconds / self.seconds:.0%} busy   "
            f"client {self.client_cpu_seconds / self.seconds:.0%} busy"
        )


async def fetch(url: str, tokens: int) -> bytearray:
    body = {
        "messages": [{"role": "user", "content": f"{secrets.token_hex(8)} {PASSAGE}"}],  # no two replies share blocks
        "max_tokens": tokens,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    address = urlsplit(url)
    transport, collector = await asyncio.get_running_loop().create_connection(Collector, address.hostname, address.port)
    transport.write(post(body))
    return await collector.reply


async def measure(url: str, streams: int, tokens: int) -> Run:
    """The clock runs from the first connection to the last byte, so templates and prompts count too."""
    before = scrape(url)
    start, cpu_start = time.perf_counter(), time.process_time()
    received = await asyncio.wait_for(asyncio.gather(*(fetch(url, tokens) for _ in range(streams))), PATIENCE_SECONDS)
    seconds, client_cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    after = scrape(url)
    replies = [Response(bytes(data)).streamed() for data in received]
    for reply in replies:
        if reply.tokens != tokens or not (PASSAGE * tokens).startswith(reply.text.rstrip("\ufffd") or "\0"):
            sys.exit(f"a stream is not the {tokens} tokens that the backend gave: {reply}")
    steps, cpu_seconds = (after[name] - before[name] for name in ("slotserve:steps_total", "process_cpu_seconds_total"))
    chunks = sum(reply.chunks for reply in replies)
    return Run(
        streams * tokens, chunks, steps, seconds, max(cpu_seconds, 1 / os.sysconf("SC_CLK_TCK")), client_cpu_seconds
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMALL_MODEL, help="for its tokenizer and chat template")
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=512, help="in each reply")
    parser.add_argument("--repeats", type=int, default=5)
    flags = parser.parse_args()
    if min(flags.streams, flags.tokens, flags.repeats) < 1:
        parser.error("--streams, --tokens and --repeats must be at least 1")
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        print("there is only one core, which the client shares: go by tok/CPU-s", file=sys.stderr)

    os.sched_setaffinity(0, cores[:1])  # every thread of the server inherits this
    sizes = [f"--max-num-seqs={flags.streams}", f"--max-queue={flags.streams}", f"--max-model-len={flags.tokens + 512}"]
    with slotserve(flags.model, *sizes, command=("-m", "benchmarks.zero_cost")) as server:
        os.sched_setaffinity(0, cores[-1:])
        uvloop.run(measure(server.url, flags.streams, min(flags.tokens, 32)))  # to warm up
        runs = []
        for _ in range(flags.repeats):
            runs.append(uvloop.run(measure(server.url, flags.streams, flags.tokens)))
            print(runs[-1], flush=True)
    by_wall_clock = statistics.median(run.tokens / run.seconds for run in runs)
    by_cpu_time = statistics.median(run.tokens / run.server_cpu_seconds for run in runs)
    per_chunk = statistics.median(run.tokens / run.chunks for run in runs)
    print(
        f"median over {flags.streams} streams: {by_wall_clock:,.0f} tok/s, "
        f"{by_cpu_time:,.0f} per second of server CPU time, {per_chunk:.2f} per chunk"
    )


if __name__ == "__main__":
    main()
