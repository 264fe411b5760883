"""The ZeroMQ sockets: one that publishes events, and one that sends past ones again."""

import asyncio
import logging
import socket
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import zmq
import zmq.asyncio

from ...backends import StartupError
from ..engine import Engine
from ..engine.host_cache import HostCache
from ..engine.job import Adapter
from .config import EventsConfig
from .reporter import Reporter
from .tree import PrefixTree
from .wire import Event, encode

logger = logging.getLogger(__name__)

_PORT = 5557
_USUAL_BLOCK_SIZE = 16  # the routers' default, which divides every step backend's
_WILDCARDS = ("*", "0.0.0.0", "[::]")
_START_OVER_SECONDS = 1.0  # the least between two retellings of the whole cache
_END_OF_REPLAY = (-1).to_bytes(8, "big", signed=True)
_MOST_RECEIVED_BYTES = 8192  # a subscription's topic, or a replay's first number


class Publisher:
    """Nothing here waits for a subscriber: ZeroMQ drops messages for one that is `hwm` behind."""

    # Set by `start`.
    block_size: int
    model_name: str

    def __init__(self, config: EventsConfig, host: str) -> None:
        """Opens the sockets, or raises `StartupError`. `host` is the server's. Call `close` afterwards."""
        self._config = config
        self._context = zmq.asyncio.Context()
        self._topic = config.topic.encode()
        self._number = 0  # of the next message
        self._recent: deque[tuple[int, zmq.Frame]] = deque(maxlen=config.buffer_steps if config.replay_endpoint else 0)
        self._lost_track = asyncio.Event()  # some subscriber has
        self._tasks: list[asyncio.Task[None]] = []
        self._replays: zmq.asyncio.Socket | None = None
        self.replay_endpoint = None
        try:
            own = f"[{host}]" if ":" in host else host or "*"
            endpoint = config.endpoint or f"tcp://{own}:{_PORT}"
            # As in vLLM, another machine's address is a subscriber's, which waits to be called.
            self.listens = _host_of(endpoint) in (None, own, *_WILDCARDS)
            self._events, self.endpoint = self._open(zmq.XPUB, endpoint, config.hwm, listens=self.listens)
            if config.replay_endpoint:
                most = config.buffer_steps + 1
                self._replays, self.replay_endpoint = self._open(zmq.ROUTER, config.replay_endpoint, most, listens=True)
        except BaseException:
            self._context.destroy(linger=0)
            raise

    def start(self, name: str, engine: Engine, host: HostCache | None, adapters: Mapping[str, Adapter]) -> None:
        """Publish a cache that is still empty. `adapters` is a live view. Raises `StartupError`."""
        size = engine.limits.block_size
        self.model_name = name
        self.block_size = self._config.block_size or (size if size % _USUAL_BLOCK_SIZE else _USUAL_BLOCK_SIZE)
        if size % self.block_size:
            raise StartupError(f"--kv-events-config: block_size must divide the backend's, which is {size}")
        tree = PrefixTree(engine, host)
        reporter = Reporter(tree, size, self.block_size)
        self._lost_track.set()  # a subscriber may remember the last process at this address
        work = [self._start_over(reporter, adapters), self._send_changes(tree, reporter), self._greet()]
        if self._replays is not None:
            work.append(self._replay(self._replays))
        self._tasks = [asyncio.create_task(one) for one in work]
        for task in self._tasks:
            task.add_done_callback(_log_failure)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._context.destroy(linger=0)

    def sources(self) -> dict[str, dict[str, Any]]:
        """By data-parallel rank. vllm-router passes over one without `encoding` and `schema_version`."""
        config = self._config
        source = {
            "enable_kv_cache_events": True,
            "publisher": "zmq",
            "encoding": "msgpack",
            "schema_version": 1,
            "endpoint": self.endpoint,
            "replay_endpoint": self.replay_endpoint,
            "topic": config.topic,
            "hwm": config.hwm,
            "buffer_steps": config.buffer_steps,
        }
        return {"0": source} if self.listens else {}

    def _open(self, kind: int, endpoint: str, hwm: int, *, listens: bool) -> tuple[zmq.asyncio.Socket, str]:
        """A socket, and its endpoint with the port that it got."""
        opened = self._context.socket(kind)
        opened.sndhwm = hwm
        opened.maxmsgsize = _MOST_RECEIVED_BYTES
        opened.tcp_keepalive = 1
        if kind == zmq.XPUB:
            opened.xpub_verbose = 1  # tell of each subscriber, and not only of a topic's first
        try:
            if listens:
                address = _numeric(endpoint)
                opened.ipv6 = address.startswith("tcp://[")
                opened.bind(address)
                return opened, opened.getsockopt_string(zmq.LAST_ENDPOINT)
            opened.ipv6 = endpoint.startswith("tcp://[")
            opened.connect(endpoint)
        except (zmq.ZMQError, OSError, UnicodeError) as error:
            raise StartupError(f"--kv-events-config: cannot open {endpoint}: {error}") from None
        return opened, endpoint

    async def _send_changes(self, tree: PrefixTree, reporter: Reporter) -> None:
        while await tree.has_changes.wait():
            if events := reporter.take_events():
                await self._send(events)
            await asyncio.sleep(0)

    async def _start_over(self, reporter: Reporter, adapters: Mapping[str, Adapter]) -> None:
        """Tell the whole cache again when a subscriber needs that, or an adapter's name has another meaning."""
        while True:
            if self._lost_track.is_set() or adapters != reporter.adapters:
                self._lost_track.clear()
                # A router drops a message whose number it saw last from the process before this one. Let that be this.
                await self._send([])
                reporter.start_over(adapters)
                await asyncio.sleep(_START_OVER_SECONDS)
            else:
                with suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self._lost_track.wait(), _START_OVER_SECONDS)

    async def _greet(self) -> None:
        """A late subscriber would never hear of a cached system prompt, and so could place nothing that follows it."""
        while True:
            if (await self._events.recv()).startswith(b"\x01"):
                self._lost_track.set()
            await asyncio.sleep(0)

    async def _replay(self, replays: zmq.asyncio.Socket) -> None:
        while True:
            caller, *request = await replays.recv_multipart()
            if len(request) == 2 and not request[0] and len(request[1]) == 8:
                first = int.from_bytes(request[1], "big")
                if first < self._number - len(self._recent):
                    self._lost_track.set()
                for count, (number, payload) in enumerate([one for one in self._recent if one[0] >= first], 1):
                    await replays.send_multipart([caller, b"", self._topic, number.to_bytes(8, "big"), payload])
                    if count % 32 == 0:
                        await asyncio.sleep(0)
                await replays.send_multipart([caller, b"", b"", _END_OF_REPLAY, b""])
            await asyncio.sleep(0)

    async def _send(self, events: list[Event]) -> None:
        number = self._number
        self._number += 1
        payload = zmq.Frame(encode(events), copy=True)  # which all queues then share
        self._recent.append((number, payload))
        await self._events.send_multipart([self._topic, number.to_bytes(8, "big"), payload])


def _host_of(endpoint: str) -> str | None:
    return endpoint.removeprefix("tcp://").rpartition(":")[0] if endpoint.startswith("tcp://") else None


def _numeric(endpoint: str) -> str:
    """ZeroMQ binds to no host name."""
    host = _host_of(endpoint)
    if host is None or host == "*" or host.startswith("["):
        return endpoint
    return f"tcp://{socket.gethostbyname(host)}:{endpoint.rpartition(':')[2]}"


def _log_failure(task: "asyncio.Task[None]") -> None:
    if not task.cancelled():
        logger.error("KV events have stopped", exc_info=task.exception())
