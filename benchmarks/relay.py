"""What `slotserve relay` costs a chunk, how many it carries on one core, and how soon a worker behind it stops.

The first two replay a chat's chunk, one token in each, from a source that costs next to nothing. Linux only.
"""

import argparse
import asyncio
import os
import re
import signal
import statistics
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

import aiohttp
import uvloop
from aiohttp import web

from .servers import Running, slotserve
from .wire import CHAT, post

RELAY = ("-m", "slotserve.server", "relay")
HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
OPENING = b'\n:journal [1,"9b1f0c5a7e2d4c3b8a6f5e4d3c2b1a09",1798000000]\n\n'
CHUNK = (
    b'data: {"id":"chatcmpl-9b1f0c5a7e2d4c3b8a6f5e4d3c2b1a09","object":"chat.completion.chunk","created":1798000000,'
    b'"model":"model","system_fingerprint":"slotserve-cpu","choices":[{"index":0,"delta":{"content":"@%d"},'
    b'"logprobs":null,"finish_reason":null}]}\n\n\n:journal [51234,[[0,[12345]]]]\n\n'
)
SENT_AT = re.compile(rb'@(\d+)"')
REQUEST = {"messages": [{"role": "user", "content": "Hi"}], "stream": True}


def http_chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


class Source(asyncio.Protocol):
    def __init__(self, streams: list[Any]) -> None:
        self._streams = streams

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        if data.endswith(b"}"):  # the request's end
            self._transport.write(HEAD + http_chunk(OPENING))
            self._streams.append(self._transport)


class Reader(asyncio.Protocol):
    def __init__(self, delays: list[int]) -> None:
        self._delays = delays

    def data_received(self, data: bytes) -> None:
        now = time.monotonic_ns()
        self._delays += (now - int(sent) for sent in SENT_AT.findall(data))


async def carry(url: str, sources: list[Any], streams: int, rate: int, seconds: float) -> tuple[float, float]:
    """Offer `rate` chunks a second, evenly. Gives how many a second arrived, and their median delay in ms."""
    loop = asyncio.get_running_loop()
    delays: list[int] = []
    sources.clear()
    readers = []
    for _ in range(streams):
        transport, _ = await loop.create_connection(lambda: Reader(delays), "127.0.0.1", int(url.rpartition(":")[2]))
        transport.write(post(REQUEST))
        readers.append(transport)
    while len(sources) < streams:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    start = time.monotonic()
    sent = 0
    while (elapsed := time.monotonic() - start) < seconds:
        due = min(int(elapsed * rate), sent + 8)
        for number in range(sent, due):
            sources[number % streams].write(http_chunk(CHUNK % time.monotonic_ns()))
        await asyncio.sleep(0 if due > sent or rate > 1000 else 0.001)
        sent = due
    for transport in readers:
        transport.abort()
    return len(delays) / elapsed, statistics.median(delays) / 1e6


def processor_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


async def measure_cost(seconds: float) -> None:
    sources: list[Any] = []
    server = await asyncio.get_running_loop().create_server(lambda: Source(sources), "127.0.0.1", 0, backlog=4096)
    url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    cores = os.sched_getaffinity(0)
    print("streams  offered/s  carried/s  direct ms  relayed ms  added ms  relay's core")
    with slotserve(url, "--no-access-log", command=RELAY) as relay:
        os.sched_setaffinity(relay.pid, {max(cores)})
        os.sched_setaffinity(0, cores - {max(cores)} or cores)
        for streams, rate in ((1, 100), (100, 5_000), (400, 20_000), (400, 30_000)):
            _, direct = await carry(url, sources, streams, rate, seconds)
            before, start = processor_seconds(relay.pid), time.monotonic()
            carried, relayed = await carry(relay.url, sources, streams, rate, seconds)
            busy = (processor_seconds(relay.pid) - before) / (time.monotonic() - start)
            print(
                f"{streams:7}{rate:11}{carried:11.0f}{direct:11.2f}{relayed:12.2f}{relayed - direct:10.2f}{busy:14.0%}"
            )
    os.sched_setaffinity(0, cores)
    server.close()


@asynccontextmanager
async def service(workers: list[Running]) -> AsyncIterator[str]:
    """Gives every request to the first of `workers`."""

    async def forward(request: web.Request) -> web.StreamResponse:
        async with session.post(workers[0].url + CHAT, data=await request.content.read()) as answer:
            response = web.StreamResponse(status=answer.status)
            await response.prepare(request)
            try:
                async for chunk in answer.content.iter_any():
                    await response.write(chunk)
            except aiohttp.ClientError:
                pass
        return response

    runner = web.ServerRunner(web.Server(forward, handler_cancellation=True))
    async with aiohttp.ClientSession() as session:
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
        await runner.cleanup()


async def measure_hand_over(model: str, streams: int, tokens: int) -> None:
    chunks = [0] * streams
    body = {**REQUEST, "max_tokens": tokens, "ignore_eos": True, "stream_options": {"include_usage": True}}

    async def read(session: aiohttp.ClientSession, index: int) -> bool:
        async with session.post(CHAT, json=body) as response:
            lines = []
            async for line in response.content:
                chunks[index] += 1
                lines.append(line)
        return lines[-2] == b"data: [DONE]\n" and b'"completion_tokens":%d,' % tokens in lines[-4]

    with ExitStack() as stack:
        flags = ("--backend", "cpu", "--threads", "1", "--kv-cache-tokens", str(2 * streams * tokens))
        workers = [stack.enter_context(slotserve(model, *flags)) for _ in range(2)]
        async with service(workers) as url:
            relay = stack.enter_context(slotserve(url, command=RELAY))
            async with aiohttp.ClientSession(relay.url) as session:
                reading = asyncio.gather(*(read(session, index) for index in range(streams)))
                while min(chunks) < 40:  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
                pid = workers.pop(0).pid
                start = time.monotonic()
                os.kill(pid, signal.SIGTERM)
                await asyncio.to_thread(os.waitid, os.P_PID, pid, os.WEXITED | os.WNOWAIT)
                seconds = time.monotonic() - start
                print(f"exit {seconds:.2f} s after SIGTERM; {sum(await reading)} of {streams} streams are whole")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=5, help="of each measurement")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="of the workers")
    flags = parser.parse_args()
    uvloop.run(measure_cost(flags.seconds))
    uvloop.run(measure_hand_over(flags.model, streams=16, tokens=200))


if __name__ == "__main__":
    main()
