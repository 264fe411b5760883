"""A bounded soak of the cpu backend: a full queue, clients that leave or stall, bad requests, and too small a cache.

Exits non-zero unless every request finished or was aborted, every block is free and memory is flat. Linux only.
"""

import argparse
import asyncio
import resource
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from .servers import Running, slotserve
from .soak_clients import MAX_MODEL_LEN, Clients
from .tiny_model import save_tiny_model
from .wire import scrape

CLIENT_TIMEOUT = 5
WARM_UP_ROUNDS = 2  # in which the heap grows to hold the load
MAX_GROWTH = 0.02
ENDED = "vllm:request_success_total"
IDLE = ("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc")


@dataclass(frozen=True)
class Round:
    metrics: Mapping[str, float]  # once it had settled; counters run from the server's start
    peak_streams: int
    connections_left: int
    memory_mb: float


def sequences(metrics: Mapping[str, float]) -> int:
    return int(metrics["vllm:num_requests_running"] + metrics["vllm:num_requests_waiting"])


async def run_round(server: Running, clients: Clients, streams: int, idle_files: float) -> Round:
    # The extra clients keep the queue full while others connect, leave or are turned away.
    load = asyncio.create_task(clients.run(streams * 3 // 2, streams * 2))
    peak = 0
    while not load.done():
        peak = max(peak, sequences(await asyncio.to_thread(scrape, server.url)))
        await asyncio.wait([load], timeout=0.1)
    await load

    last_step, deadline = -1.0, 0.0
    while True:
        metrics = await asyncio.to_thread(scrape, server.url)
        connections = max(int(metrics["process_open_fds"] - idle_files), 0)
        if metrics["slotserve:steps_total"] != last_step:
            last_step, deadline = metrics["slotserve:steps_total"], time.monotonic() + 4 * CLIENT_TIMEOUT
        if not (connections or any(metrics[name] for name in IDLE)) or time.monotonic() > deadline:
            break
        await asyncio.sleep(0.2)
    await clients.wake_stalled()
    return Round(metrics, peak, connections, server.memory_mb())


async def soak(server: Running, clients: Clients, flags: argparse.Namespace) -> list[Round]:
    await clients.warm_up()
    idle_files = scrape(server.url)["process_open_fds"]
    await clients.learn_answers()
    rounds = []
    for number in range(1, flags.rounds + 1):
        start = time.monotonic()
        rounds.append(last := await run_round(server, clients, flags.streams, idle_files))
        print(
            f"round {number}: {time.monotonic() - start:.0f} s, {last.peak_streams} streams at once, "
            f"{last.metrics['vllm:num_preemptions_total']:.0f} preemptions so far, {last.memory_mb:.1f} MB resident",
            flush=True,
        )
    return rounds


def checks(rounds: Sequence[Round], ledger: Counter[str], streams: int) -> Iterator[tuple[bool, str]]:
    metrics = rounds[-1].metrics
    finished, aborted = int(metrics[f"{ENDED}/length"]), int(metrics[f"{ENDED}/abort"])
    # The server may finish a reply whose client has gone, and a client that left early cannot know if it was admitted.
    cut_short = ledger["left midway"] + ledger["stalled, dropped"]
    whole = ledger["finished"] + ledger["stalled, buffered"]
    least, most = whole + cut_short, whole + cut_short + ledger["left early"]
    scheduled = int(metrics["vllm:request_queue_time_seconds_count"])
    server_errors = sum(value for name, value in metrics.items() if name.startswith("slotserve:http_requests_total/5"))
    peak, preemptions = min(one.peak_streams for one in rounds), metrics["vllm:num_preemptions_total"]

    yield peak >= streams, f"every round had {streams} streams open at once: the lowest peak is {peak}"
    yield (
        not ledger["fault"],
        f"every reply read to its end is whole, and as the idle server gave it: {ledger['fault']} not",
    )
    yield not server_errors, f"no 5xx: {server_errors:.0f}"
    yield (
        max(least, scheduled) <= finished + aborted <= most and finished >= whole,
        f"every admitted request ended: {finished} finished and {aborted} aborted, of {scheduled} that got a slot; "
        f"the clients saw {whole} finish, and between {least} and {most} admitted",
    )
    yield aborted > 0, f"leaving aborts a request: {aborted} aborted"
    yield ledger["rejected"] > 0, f"bad requests get their 4xx: {ledger['rejected']}"
    yield ledger["stalled, dropped"] > 0, f"stalled readers are dropped: {ledger['stalled, dropped']}"
    yield preemptions > 0, f"the cache forced preemptions: {preemptions:.0f}"
    for name in IDLE:
        left = max(one.metrics[name] for one in rounds)
        yield not left, f"{name} is 0 after every round: {left:g}"
    connections = max(one.connections_left for one in rounds)
    yield not connections, f"no connection outlives its round: {connections}"
    if len(rounds) > WARM_UP_ROUNDS:
        warm = max(one.memory_mb for one in rounds[:WARM_UP_ROUNDS])
        growth = max(one.memory_mb for one in rounds[WARM_UP_ROUNDS:]) / warm - 1
        yield (
            growth <= MAX_GROWTH,
            f"memory stays within {MAX_GROWTH:.0%} of its {warm:.1f} MB when warm: {growth:+.1%}",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="default: a tiny checkpoint with random weights")
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=5, help=f"memory is judged from round {WARM_UP_ROUNDS + 1} on")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--time-limit", type=float, default=900, help="seconds, after which the soak fails")
    flags = parser.parse_args()
    if flags.streams < 16 or flags.rounds < 1:
        parser.error("--streams must be at least 16, and --rounds at least 1")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    if most_files < 2 * flags.streams + 64:
        parser.error(f"this process may open only {most_files} files; raise `ulimit -Hn`, or lower --streams")
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    slots = flags.streams // 4
    settings = {
        "backend": "cpu",
        "threads": None if flags.model else 1,
        "max-num-seqs": slots,
        "max-num-batched-tokens": 512,
        "max-queue": flags.streams,
        "max-model-len": MAX_MODEL_LEN,
        "kv-cache-tokens": max(slots * 32, MAX_MODEL_LEN),  # about half of what the slots would fill
        "client-timeout": CLIENT_TIMEOUT,
    }
    with tempfile.TemporaryDirectory() as folder:
        if not flags.model:
            save_tiny_model(Path(folder))
        arguments = [f"--{name}={value}" for name, value in settings.items() if value]
        with slotserve(flags.model or folder, *arguments) as server:
            clients = Clients(server.url, flags.seed)
            try:
                rounds = asyncio.run(asyncio.wait_for(soak(server, clients, flags), flags.time_limit))
            except asyncio.TimeoutError:
                sys.exit(f"FAILED: requests are still open after {flags.time_limit:g} s; so far {dict(clients.ledger)}")

    print("clients:", ", ".join(f"{count} {outcome}" for outcome, count in clients.ledger.most_common()))
    for fault in clients.faults[:10]:
        print("fault:", fault)
    results = list(checks(rounds, clients.ledger, flags.streams))
    for passed, claim in results:
        print("ok    " if passed else "FAILED", claim)
    if len(rounds) <= WARM_UP_ROUNDS:
        print(f"memory is not judged: that takes more than {WARM_UP_ROUNDS} rounds")
    sys.exit(0 if all(passed for passed, _ in results) else 1)


if __name__ == "__main__":
    main()
