"""A rank other than 0. It does as it is told, and lives exactly as long as its link."""

import contextlib
import json
import logging
import os
import queue
import signal
import socket
import threading
import time
from collections import deque
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, TypeVar

from ...checkpoint import Fields
from ...errors import StartupError, one_line
from ...interface import LoadConfig
from ...machine.ranks import RankInfo
from ...model import Architecture, DecoderSpec, Transformer
from ...model.families import architecture_of
from ...runtime.runner import Runner
from ...runtime.sizing import CacheRoom
from ...runtime.windows import narrowed
from . import messages
from .messages import Message, frame, read_messages

if TYPE_CHECKING:
    from .circuit import Circuit
    from .collectives import Store
    from .stage import Stage

T = TypeVar("T")

logger = logging.getLogger(__name__)

_ECHO_SECONDS = 0.5


class RankBackend(Protocol):
    """What a follower needs of its backend."""

    check_seconds: float

    def check_device(self) -> None: ...

    def open_rank(self, config: LoadConfig, rank: RankInfo) -> None: ...

    def load_stage(self, config: LoadConfig, architecture: Architecture, length: int) -> "Stage": ...

    def create_runner(self, model: Transformer, max_tokens: int, max_logit_rows: int) -> Runner: ...


class Follower:
    def __init__(self, link: socket.socket) -> None:
        """Starts to listen to rank 0. Call it on the main thread."""
        self._link = link
        self._status = 1
        self._orders: queue.SimpleQueue[Message] = queue.SimpleQueue()
        for number in (signal.SIGINT, signal.SIGTERM):  # rank 0 gets them too, and needs this rank while it drains
            signal.signal(number, signal.SIG_IGN)
        self._listener = threading.Thread(target=self._listen, name="slotserve-link", daemon=True)
        self._listener.start()

    def run(self, backend: RankBackend, config: LoadConfig, rank: RankInfo, store: "Store | None" = None) -> NoReturn:
        """Follows rank 0 until it ends. Under torchrun there is a `store`, and the device is open already."""
        try:
            if store is None:
                backend.open_rank(config, rank)
            self._follow(backend, config, rank, store)
        except Exception as error:
            if not isinstance(error, StartupError):
                time.sleep(_ECHO_SECONDS)  # if this only echoes another rank's end, rank 0 hangs up meanwhile
                logger.exception("rank %d has failed", rank.rank)
            with contextlib.suppress(OSError):
                self._send(messages.Failed(one_line(error)))
        self._listener.join()
        raise AssertionError("the listener ends the process")

    def _follow(self, backend: RankBackend, config: LoadConfig, rank: RankInfo, store: "Store | None") -> None:
        from .collectives import reach_store

        load = self._expect(messages.Load)
        stage = backend.load_stage(config, _architecture(load, config), load.length)
        self._send(messages.Loaded(stage.summary, stage.part_kinds, stage.holding))
        join = self._expect(messages.Join)
        store = store if join.port is None else reach_store(join.port)
        assert store is not None
        stage.collectives.join(store, stage.ops.device)
        runner = backend.create_runner(stage, join.max_tokens, join.max_logit_rows)
        hidden: Any = None
        circuits: deque[Circuit] = deque()
        while True:
            match self._next_order(backend):
                case messages.Forward() as forward if stage.begins_ring:
                    circuits.append(stage.start(stage.ops.prepare(forward.unpack()), {}))
                case messages.Forward() as forward:
                    hidden = runner.forward(stage.share_tokens(forward.unpack()))
                case messages.Collect():
                    hidden = circuits.popleft().result()
                case messages.Head(rows):
                    stage.head(stage.ops.select(hidden, rows.unpack()))
                case messages.Copy(copies):
                    runner.copy_blocks(copies.unpack())
                case messages.Read(group, blocks, dtype):
                    self._send(messages.Part.of(runner.start_read(group, blocks.unpack(), dtype)()))
                case messages.Write(group, blocks, part):
                    runner.write_rows(group, blocks.unpack(), part.unpack())
                case messages.Measure():
                    free = stage.own_share(runner.free_memory(), rank.local_ranks)
                    self._send(messages.Measured(CacheRoom(free, stage.block_bytes)))
                case messages.Allocate(blocks):
                    runner.allocate(blocks)
                    self._send(messages.Allocated())
                case messages.Stop():
                    stage.collectives.leave()
                    return

    def _next_order(self, backend: RankBackend) -> Message:
        while True:
            with contextlib.suppress(queue.Empty):
                return self._orders.get(timeout=backend.check_seconds)
            backend.check_device()

    def _expect(self, kind: type[T]) -> T:
        order = self._orders.get()
        assert isinstance(order, kind)
        return order

    def _send(self, message: Message) -> None:
        self._link.sendall(frame(message))

    def _listen(self) -> None:
        try:
            for message in read_messages(self._link):
                if isinstance(message, messages.Stop):
                    self._status = 0
                self._orders.put(message)
            if self._status and self._link.family != socket.AF_UNIX:  # a spawned rank shares rank 0's log
                logger.error("rank 0 has stopped or cannot be reached; its log has the cause")
        except Exception:
            logger.exception("rank 0 cannot be understood; run the same version of slotserve on every host")
        finally:
            logging.shutdown()  # the log is written from a thread
            os._exit(self._status)  # the main thread may be inside a collective that will never return


def _architecture(load: messages.Load, config: LoadConfig) -> Architecture:
    """The model as rank 0 serves it, whatever this host's own flags say."""
    if load.commit and config.commit and load.commit != config.commit:  # each host has its own cache
        raise StartupError(
            f"this host has the model at commit {config.commit}, and rank 0 at {load.commit}; "
            "give every host the same commit as --revision"
        )
    architecture = architecture_of(Fields(config.model / "config.json", json.loads(load.config)))
    assert isinstance(architecture, DecoderSpec)
    windows = replace(config, attention_window=load.attention_window, sink_tokens=load.sink_tokens)
    return narrowed(replace(architecture, has_head=load.has_head), windows)
