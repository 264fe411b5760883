"""The soak's clients, good and bad, and their ledger of how each request ended."""

import asyncio
import http.client
import json
import random
import socket
import struct
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from string import ascii_lowercase
from typing import Any
from urllib.parse import urlsplit

from .wire import CHAT, Response, post

MAX_MODEL_LEN = 512
LONG_REPLY = 320  # tokens; with their top logprobs, several times what the buffers to a slow reader hold
MIDDLING_REPLY = 100  # too much for the kernel's buffers, yet so little that no write of the server's has to wait
HI = [{"role": "user", "content": "Hi"}]
BAD_REQUESTS = [
    (400, post(b'{"messages": [')),
    (400, post(b"\xff\xfe")),
    (400, post(b"[" * 5000)),
    (400, post({"messages": []})),
    (400, post({"messages": HI, "stream": True, "temperature": -1})),
    (400, post({"messages": HI, "stream": True, "max_tokens": 10**6})),
    (400, post({"messages": HI, "logit_bias": {"99999999": 1}})),
    (400, post({"messages": HI, "structured_outputs": {"regex": "("}})),
    (400, post({"messages": [{"role": "user", "content": "too long " * MAX_MODEL_LEN}], "stream": True})),
    (404, post({"messages": HI, "model": "another"})),
    (404, post({}, f"{CHAT}/none")),
]


@dataclass
class Question:
    body: dict[str, Any]
    answer: str = ""  # as the idle server gave it


def make_question(rng: random.Random, tokens: int) -> Question:
    words = ("".join(rng.choices(ascii_lowercase, k=2)) for _ in range(rng.randint(1, 24)))
    stream = {"stream": True, "stream_options": {"include_usage": True}}
    sampling = {"max_tokens": tokens, "ignore_eos": True, "temperature": 1, "seed": rng.getrandbits(31)}
    return Question({"messages": [{"role": "user", "content": " ".join(words)}], **stream, **sampling})


class Clients:
    """Each behaviour makes one request, and returns its outcome."""

    def __init__(self, url: str, seed: int) -> None:
        self._address, self._rng = (urlsplit(url).hostname, urlsplit(url).port), random.Random(seed)
        self._short = [make_question(self._rng, self._rng.randint(8, 80)) for _ in range(24)]
        self._long = make_question(self._rng, LONG_REPLY)
        self._middling = make_question(self._rng, MIDDLING_REPLY)
        self._stalled: list[socket.socket] = []
        self.ledger: Counter[str] = Counter()
        self.faults: list[str] = []

    async def warm_up(self) -> None:
        """Have the server open what it opens only on demand, such as the pipes to its trial of grammars."""
        for _, request in BAD_REQUESTS:
            with await self._send(request) as connection:
                await _read(connection)

    async def learn_answers(self) -> None:
        """The cpu backend gives one answer for one seed, whatever the load, so every later reply must equal these."""
        for question in (*self._short, self._middling, self._long):
            with await self._send(post(question.body)) as connection:
                question.answer = Response(await _read(connection)).streamed().text
            self.ledger["finished"] += 1

    async def run(self, clients: int, requests: int) -> None:
        shares = {
            self._leave_midway: 15,
            self._leave_early: 5,
            self._ask_badly: 5,
            self._pause: 1,
            self._stall_early: 1,
            self._stall_near_the_end: 1,
        }
        behaviours = [one for one, percent in shares.items() for _ in range(max(requests * percent // 100, 2))]
        behaviours += [self._read_all] * (requests - len(behaviours))
        self._rng.shuffle(behaviours)

        async def client() -> None:
            while behaviours:
                behaviour = behaviours.pop()
                while await self._record(behaviour) == "refused":  # noqa: ASYNC110
                    await asyncio.sleep(self._rng.uniform(0.5, 1.5))

        await asyncio.gather(*(client() for _ in range(clients)))

    async def wake_stalled(self) -> None:
        """Until now their connections have stayed open and unread, so the server had to let go of them by itself."""
        while self._stalled:
            await self._record(self._wake)

    async def _record(self, behaviour: Callable[[], Awaitable[str]]) -> str:
        try:
            outcome = await behaviour()
        except (OSError, ValueError, LookupError, http.client.HTTPException) as error:
            outcome = "fault"
            self.faults.append(f"{behaviour.__name__}: {type(error).__name__}: {error}")
        if outcome:
            self.ledger[outcome] += 1
        return outcome

    async def _read_all(self) -> str:
        question = self._rng.choice(self._short)
        with await self._ask(question) as connection:
            return _judge(await _read(connection), question)

    async def _leave_midway(self) -> str:
        with await self._ask(self._long) as connection:
            received = await _read(connection, self._rng.randint(200, 8000))
            if not received.startswith(b"HTTP/1.1 200"):
                return _judge(received + await _read(connection), self._long)
            self._maybe_reset(connection)
        return "left midway"

    async def _leave_early(self) -> str:
        """Partway through its own body, while its prompt is prepared, or from the queue."""
        request = post(self._long.body)
        with await self._send(request[: self._rng.choice([None, None, -20])]) as connection:
            await asyncio.sleep(self._rng.choice([0, 0.002, 0.5]))
            self._maybe_reset(connection)
        return "left early"

    async def _ask_badly(self) -> str:
        status, request = self._rng.choice(BAD_REQUESTS)
        with await self._send(request) as connection:
            response = Response(await _read(connection))
        if response.status not in (status, 429) or not json.loads(response.body)["error"]["message"]:
            raise ValueError(f"{request[-80:]!r} got {response.status}, and not {status}")
        return "rejected" if response.status == status else "refused"

    async def _pause(self) -> str:
        with await self._ask(self._long, slow=True) as connection:
            received = await _read(connection, 1)
            await asyncio.sleep(0.5)
            return _judge(received + await _read(connection), self._long)

    async def _stall_early(self) -> str:
        return await self._stall(self._long)

    async def _stall_near_the_end(self) -> str:
        return await self._stall(self._middling)

    async def _stall(self, question: Question) -> str:
        with await self._ask(question, slow=True) as connection:
            received = await _read(connection, len(b"HTTP/1.1 200"))
            if not received.startswith(b"HTTP/1.1 200"):
                return _judge(received + await _read(connection), question)
            self._stalled.append(connection.dup())
        return ""  # known once it wakes

    async def _wake(self) -> str:
        with self._stalled.pop() as connection, suppress(ConnectionResetError):
            if b"data: [DONE]" in await _read(connection):
                return "stalled, buffered"
        return "stalled, dropped"

    async def _ask(self, question: Question, *, slow: bool = False) -> socket.socket:
        extras: dict[str, Any] = {
            "user": f"user {self._rng.getrandbits(32)}"
        }  # whatever is kept by caller must go again
        if self._rng.random() < 0.5:
            extras["cache_salt"] = str(self._rng.getrandbits(32))
        if slow:
            extras |= {"logprobs": True, "top_logprobs": 20}
        return await self._send(post(question.body | extras), slow=slow)

    async def _send(self, request: bytes, *, slow: bool = False) -> socket.socket:
        loop, connection = asyncio.get_running_loop(), socket.socket()
        connection.setblocking(False)
        if slow:  # otherwise loopback's buffers take megabytes, and the server never notices the stall
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)
        await loop.sock_connect(connection, self._address)
        await loop.sock_sendall(connection, request)
        return connection

    def _maybe_reset(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", self._rng.getrandbits(1), 0))


async def _read(connection: socket.socket, limit: int = 2**31) -> bytes:
    """Up to `limit` bytes, or until the server closes."""
    loop, received = asyncio.get_running_loop(), bytearray()
    while len(received) < limit and (data := await loop.sock_recv(connection, min(limit - len(received), 2**16))):
        received += data
    return bytes(received)


def _judge(received: bytes, question: Question) -> str:
    response = Response(received)
    if response.status == 429 and "Retry-After" in response.headers:
        return "refused"
    reply = response.streamed()
    if (reply.text, reply.tokens, reply.finish_reason) != (question.answer, question.body["max_tokens"], "length"):
        raise ValueError(f"the idle server answered {question.answer!r}, and the busy one {reply}")
    return "finished"
