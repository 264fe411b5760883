"""The followers as rank 0 sees them: started, told, gathered, watched and stopped."""

import asyncio
import contextlib
import os
import pickle
import queue
import socket
import subprocess
import sys
import threading
from collections.abc import Awaitable
from typing import Any, TypeVar

from ...errors import BackendError, one_line
from .messages import Failed, Message, frame, read_messages

T = TypeVar("T")

_CAUSE_SECONDS = 2
# Not `-m`, which would let files in the working directory stand in for libraries.
_START = f"import sys; sys.path = list(filter(None, sys.path)); from {__package__}.spawned import main; main()"


class Followers:
    """Make it on the event loop. After one loss it stays lost, since the ranks are no longer in step."""

    def __init__(self) -> None:
        self._links: list[socket.socket] = []  # of ranks 1 and up
        self._replies: list[queue.SimpleQueue[Message | None]] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        self._causes: list[str] = []  # the first is the real one, and the rest follow from it
        self._broken = threading.Event()
        self.lost: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    def spawn(self, orders: object) -> None:
        """Start the next rank on this host. `spawned.main` unpickles `orders` there."""
        ours, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-c", _START, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            )
        self._processes.append(process)
        self.add(ours)
        assert process.stdin is not None
        with contextlib.suppress(BrokenPipeError), process.stdin:  # its link reports an early death
            pickle.dump(orders, process.stdin)

    def add(self, link: socket.socket) -> None:
        self._links.append(link)
        self._replies.append(queue.SimpleQueue())
        rank = len(self._links)
        threading.Thread(target=self._listen, args=(rank,), name=f"slotserve-rank-{rank}", daemon=True).start()

    def broadcast(self, message: Message, *, below: int | None = None) -> None:
        """Sends to every follower, or to those below a rank."""
        data = frame(message)
        for link in self._links if below is None else self._links[: below - 1]:
            self._send(link, data)

    def send(self, rank: int, message: Message) -> None:
        self._send(self._links[rank - 1], frame(message))

    def gather(self, kind: type[T]) -> list[T]:
        """Waits for one reply from each follower."""
        gathered = []
        for replies in self._replies:
            reply = replies.get()
            if reply is None:
                raise BackendError(self._causes[0])
            assert isinstance(reply, kind)
            gathered.append(reply)
        return gathered

    def abandon(self, error: Exception) -> BackendError:
        """Give up after an error of rank 0's own, which is most often the echo of another rank's end."""
        self._broken.wait(_CAUSE_SECONDS)
        self._break(f"rank 0 has failed: {one_line(error)}")
        return BackendError(self._causes[0])

    async def unless_lost(self, work: Awaitable[T]) -> T:
        """Awaits `work`, or raises as soon as a rank is lost. A collective would wait long for a dead rank."""
        task = asyncio.ensure_future(work)
        either: list[asyncio.Future[Any]] = [task, self.lost]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if self.lost.done():
                raise BackendError(self.lost.result())
            return task.result()
        finally:
            task.cancel()

    def shut_down(self) -> None:
        self._hang_up()
        for process in self._processes:
            process.kill()  # it has nothing to save, and may be stuck
        for process in self._processes:
            process.wait()
        for link in self._links:
            link.close()

    def _send(self, link: socket.socket, data: bytes) -> None:
        try:
            link.sendall(data)
        except OSError as error:
            raise self.abandon(error) from None

    def _listen(self, rank: int) -> None:
        cause = f"rank {rank} was lost: its process ended, or its host cannot be reached"
        replies = self._replies[rank - 1]
        try:
            for message in read_messages(self._links[rank - 1]):
                if isinstance(message, Failed):
                    cause = f"rank {rank} has failed: {message.reason}"
                    break
                replies.put(message)
        finally:
            self._break(cause)
            replies.put(None)

    def _break(self, cause: str) -> None:
        self._causes.append(cause)
        self._broken.set()
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self.lost.get_loop().call_soon_threadsafe(self._announce)
        self._hang_up()

    def _announce(self) -> None:
        if not self.lost.done():
            self.lost.set_result(self._causes[0])

    def _hang_up(self) -> None:
        """A follower exits as soon as its link closes, whatever it is doing."""
        for link in self._links:
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)
