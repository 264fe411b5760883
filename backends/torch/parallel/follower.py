"""A rank other than 0. It does as it is told, and lives exactly as long as its link."""

import contextlib
import logging
import os
import queue
import signal
import socket
import threading
import time
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from ...errors import StartupError
from ...interface import LoadConfig
from ...machine.ranks import RankInfo
from . import messages
from .messages import Message, frame, read_messages
from .team import summary

if TYPE_CHECKING:
    from .backend import ParallelBackend
    from .collectives import Store

T = TypeVar("T")

logger = logging.getLogger(__name__)

_ECHO_SECONDS = 0.5


class Follower:
    def __init__(self, link: socket.socket) -> None:
        """Call it on the main thread."""
        self._link, self._status = link, 1
        self._orders: queue.SimpleQueue[Message] = queue.SimpleQueue()
        for number in (signal.SIGINT, signal.SIGTERM):  # rank 0 gets them too, and needs this rank while it drains
            signal.signal(number, signal.SIG_IGN)
        self._listener = threading.Thread(target=self._listen, name="slotserve-link", daemon=True)
        self._listener.start()

    def run(
        self, backend: "ParallelBackend", config: LoadConfig, seat: RankInfo, store: "Store | None" = None
    ) -> NoReturn:
        """Under torchrun there is a `store`, and the device is open already."""
        try:
            if store is None:
                backend.take_seat(config, seat)
            self._follow(backend, config, seat, store)
        except Exception as error:
            if not isinstance(error, StartupError):
                time.sleep(_ECHO_SECONDS)  # if this only echoes another rank's end, rank 0 hangs up meanwhile
                logger.exception("rank %d has failed", seat.rank)
            with contextlib.suppress(OSError):
                self._say(messages.Failed(summary(error)))
        self._listener.join()
        raise AssertionError("the listener ends the process")

    def _follow(self, backend: "ParallelBackend", config: LoadConfig, seat: RankInfo, store: "Store | None") -> None:
        from .collectives import reach_store

        load = self._expect(messages.Load)
        if load.commit and config.commit and load.commit != config.commit:  # each host has its own cache
            raise StartupError(
                f"this host has the model at commit {config.commit}, and rank 0 at {load.commit}; "
                "give every host the same commit as --revision"
            )
        shard = backend.load_shard(config, load.model, backend.create_ops(config, load.model), load.length)
        self._say(messages.Loaded(backend.terms(shard), shard.block_bytes))
        join = self._expect(messages.Join)
        store = store if join.port is None else reach_store(join.port)
        assert store is not None
        shard.collectives.join(store, shard.ops.device)
        runner = backend.create_device_runner(shard, join.max_tokens, join.max_logit_rows)
        hidden: Any = None
        while True:
            match self._orders.get():
                case messages.Forward() as forward:
                    hidden = runner.forward(forward.unpack())
                case messages.Logits(rows):
                    shard.logits(shard.ops.select(hidden, rows.unpack()))
                case messages.Copy(copies):
                    runner.copy_blocks(copies.unpack())
                case messages.Measure():
                    self._say(messages.Measured(runner.free_memory() // backend.memory_sharers(shard)))
                case messages.Allocate(blocks):
                    runner.allocate(blocks)
                    self._say(messages.Allocated())
                case messages.Stop():
                    shard.collectives.leave()
                    return

    def _expect(self, kind: type[T]) -> T:
        order = self._orders.get()
        assert isinstance(order, kind)
        return order

    def _say(self, message: Message) -> None:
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
