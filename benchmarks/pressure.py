"""Sends the largest requests that every route takes, beside a live stream, and watches /livez and the memory.

python -m benchmarks.pressure [MODEL] [--seed N] [--only TEXT]

The backend costs nothing and has a context of 131,072 tokens, so the figures are the server's own. MODEL supplies the
tokenizer and the template.
"""

import argparse
import asyncio
import gzip
import http.client
import json
import multiprocessing
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from slotserve.backends import Backend, Batch, Capability, Limits, LoadConfig, Probe, SlotResult
from slotserve.backends.checkpoint import Fields
from slotserve.backends.interface import GENERATION, CacheGroup
from slotserve.sampling import HostSlots, TokenLogprobs
from slotserve.server import cli
from slotserve.server.service import loading
from slotserve.server.settings import SMALL_MODEL

from . import big_bodies
from .servers import Running, slotserve
from .wire import CHAT

BODY_BYTES = 8 * 2**20
CONTEXT = 2**17
MAX_WAIT_MS, MAX_GROWTH_MB = 250, 300
COMPLETIONS = "/v1/completions"
HI = [{"role": "user", "content": "Hi"}]


class Instant(Backend):
    """Answers at once, with as many logprobs as are asked for."""

    @classmethod
    def probe(cls) -> Probe:
        return Probe(True, "needs nothing")

    async def load(self, config: LoadConfig) -> Limits:
        self._embeds = config.task == "embed"
        return Limits(
            vocab_size=Fields.read(config.model / "config.json").count("vocab_size"),
            max_model_len=512 if self._embeds else CONTEXT,
            max_num_seqs=64,
            max_num_batched_tokens=2048,
            block_size=16,
            cache_groups=(CacheGroup(2**16),),
            capabilities=frozenset({Capability.POOLING}) if self._embeds else GENERATION,
        )

    async def step(self, batch: Batch, slots: HostSlots) -> list[SlotResult]:
        return await asyncio.to_thread(self._step, batch, slots)

    def _step(self, batch: Batch, slots: HostSlots) -> list[SlotResult]:
        def scores(slot: int) -> TokenLogprobs:
            return TokenLogprobs(
                -0.5, tuple((300 + rank, -1 / (3 + rank)) for rank in range(slots.logprob_count[slot]))
            )

        time.sleep(0.002)
        results = {slot: SlotResult(slot, prompt_logprobs=[]) for slot in batch.slots.tolist()}
        for slot in batch.token_slots[batch.score_at].tolist():
            results[slot].prompt_logprobs.append(scores(slot))
        for slot in batch.token_slots[batch.draw_at].tolist():
            if self._embeds:
                results[slot].vector, results[slot].finish_reason = np.full(4096, 0.123, np.float32), "stop"
            else:
                results[slot].tokens = [300]
                results[slot].logprobs = [scores(slot)] if slots.logprob_count[slot] >= 0 else []
        return list(results.values())


def connect(url: str) -> http.client.HTTPConnection:
    return http.client.HTTPConnection(url.removeprefix("http://"), timeout=300)


def post(url: str, path: str, body: bytes | dict[str, Any], headers: dict[str, str] | None = None) -> int:
    with closing(connect(url)) as connection:
        connection.request("POST", path, body if isinstance(body, bytes) else json.dumps(body), headers or {})
        response = connection.getresponse()
        while response.read(2**20):
            pass
        return response.status


def crowd(url: str, path: str, body: dict[str, Any], clients: int) -> str:
    data = json.dumps(body).encode()
    with ThreadPoolExecutor(clients) as pool:
        return str(dict(Counter(pool.map(lambda _: post(url, path, data), range(clients)))))


def unfinished_bodies(url: str) -> int:
    """100 connections stop just short of a whole body, and then a long request comes."""
    packed = gzip.compress(b" " * (BODY_BYTES - 1))
    with ExitStack() as stack:
        for _ in range(100):
            connection = stack.enter_context(closing(connect(url)))
            connection.request("POST", CHAT, packed, {"Content-Encoding": "gzip", "Content-Length": f"{2**20}"})
        time.sleep(3)
        return post(url, CHAT, {"messages": HI, "max_tokens": 1, "padding": " " * 2**22})


def combinations(embeds: bool) -> Iterator[tuple[str, Callable[[str], object]]]:
    """What no single field shows."""

    def one(path: str, **body: Any) -> Callable[[str], int]:
        return partial(post, path=path, body=body)

    if embeds:
        cut = {"truncate_prompt_tokens": -1}
        yield "a long text, cut", one("/v1/embeddings", input="." * 8_000_000, **cut)
        yield "2,048 long texts", one("/v1/embeddings", input=["1" * 4000] * 2048, **cut)
        return
    scored = {"logprobs": True, "top_logprobs": 20}
    wide = "a <b> " * 1_390_000 + "\N{SLIGHTLY SMILING FACE}"  # Python then takes four bytes for each character
    yield "a wide message", one(CHAT, messages=[{"role": "user", "content": wide}])
    yield "a wide tool", one(CHAT, messages=HI, tools=[{"function": {"name": "f", "description": wide}}])
    yield "markers", one("/tokenize", prompt="<|im_end|>" * 830_000, return_token_strs=True)
    yield "salt, n=128", one(COMPLETIONS, prompt="a", cache_salt="x" * 4096, n=128)
    yield "whole context, n=128", one(COMPLETIONS, prompt=[300] * (CONTEXT - 2), n=128, max_tokens=2, echo=True)
    yield "echo of spaces, n=128", one(COMPLETIONS, prompt=" " * 200_000, n=128, max_tokens=2, echo=True)
    yield "128 long prompts", one(COMPLETIONS, prompt=[f"{index}{'1' * 32_000}" for index in range(128)], max_tokens=1)
    yield "echo with logprobs", one(COMPLETIONS, prompt=[300] * 750, n=128, max_tokens=1, echo=True, logprobs=20)
    yield "one echo with logprobs", one(COMPLETIONS, prompt=[300] * 99_000, max_tokens=1, echo=True, logprobs=20)
    yield "chat with logprobs", one(CHAT, messages=HI, n=128, max_tokens=780, **scored)
    yield "the same, streamed", one(CHAT, messages=HI, n=128, max_tokens=780, stream=True, **scored)
    yield (
        "a response with logprobs",
        one("/v1/responses", input="a", max_output_tokens=5000, top_logprobs=20, stream=True),
    )
    yield "64 stops, n=128", one(CHAT, messages=HI, n=128, max_tokens=200, stop=[f"{'l' * 500}{i}" for i in range(64)])
    yield "beams", one(COMPLETIONS, prompt=[300] * 8000, n=16, use_beam_search=True, max_tokens=20)
    yield "the longest tokens", one("/detokenize", tokens=[48_000] * 2**20)
    yield "a costly schema", one(CHAT, messages=HI, guided_json={"type": "integer", "multipleOf": 9_999_991})
    yield (
        "a gzip bomb",
        partial(post, path=CHAT, body=gzip.compress(bytes(2**29)), headers={"Content-Encoding": "gzip"}),
    )
    yield "unfinished bodies", unfinished_bodies
    for name, prompt in [("texts", "1" * 8_000_000), ("ids", [3000] * 1_390_000), ("books", "cat " * 100_000)]:
        yield f"32 long {name} at once", partial(crowd, path=COMPLETIONS, body={"prompt": prompt}, clients=32)


def watch(url: str, streams: bool, longest_wait: Any, events: Any) -> None:
    """In a process of its own, so that making the bodies delays nothing here."""

    def stream() -> None:
        while True:
            connection = connect(url)
            connection.request("POST", COMPLETIONS, json.dumps({"prompt": "a", "max_tokens": 10_000, "stream": True}))
            for _ in connection.getresponse():
                events.value += 1

    if streams:
        threading.Thread(target=stream, daemon=True).start()
    connection = connect(url)
    while True:
        start = time.perf_counter()
        connection.request("GET", "/livez")
        connection.getresponse().read()
        longest_wait.value = max(longest_wait.value, time.perf_counter() - start)
        time.sleep(0.005)


def run(server: Running, embeds: bool, flags: argparse.Namespace) -> list[tuple[float, float, str]]:
    """Each request's longest wait for /livez in ms, its peak growth in MB since the start, and its name."""
    sends = [
        (str(case), lambda url, case=case: post(url, case.path, case.body(BODY_BYTES)))
        for case in big_bodies.cases(flags.seed)
        if (case.path == "/v1/embeddings") == embeds
    ]
    longest_wait, events = multiprocessing.RawValue("d"), multiprocessing.RawValue("q")
    watcher = multiprocessing.Process(target=watch, args=(server.url, not embeds, longest_wait, events), daemon=True)
    watcher.start()
    time.sleep(0.5)
    at_rest, rows = server.memory_mb(), []
    for name, send in [*sends, *combinations(embeds)]:
        if flags.only not in name:
            continue
        longest_wait.value = 0
        Path(f"/proc/{server.pid}/clear_refs").write_text("5")  # resets the peak
        start, status = time.perf_counter(), send(server.url)
        time.sleep(0.02)
        wait, growth = longest_wait.value * 1000, server.memory_mb("VmHWM") - at_rest
        print(f"{wait:5.0f} ms {growth:5.0f} MB {time.perf_counter() - start:6.2f} s  {status}  {name}", flush=True)
        rows.append((wait, growth, name))
    if not watcher.is_alive() or not (embeds or events.value):
        sys.exit("the probe or the stream failed")
    watcher.terminate()
    return rows


def main() -> None:
    if sys.argv[1:2] == ["serve"]:
        loading.create_backend = lambda settings: ("instant", Instant())
        return cli.main()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default=SMALL_MODEL)
    parser.add_argument("--seed", type=int, default=0, help="chooses what the fields are filled with")
    parser.add_argument("--only", default="", help="send only the requests whose name holds this")
    flags, rows = parser.parse_args(), []
    for task in ("generate", "embed"):
        with slotserve(flags.model, "--task", task, command=("-m", "benchmarks.pressure", "serve")) as server:
            rows += run(server, task == "embed", flags)
    (wait, _, slowest), (_, growth, largest) = max(rows), max(rows, key=lambda row: row[1])
    print(f"{len(rows)} requests\nthe longest wait for /livez: {wait:.0f} ms, for {slowest}")
    print(f"the most growth in memory: {growth:.0f} MB, for {largest}")
    sys.exit(wait > MAX_WAIT_MS or growth > MAX_GROWTH_MB)


if __name__ == "__main__":
    main()
