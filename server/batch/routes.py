"""The server's own routes, reached through a pair of sockets. So a batch opens no port, and has no code per route."""

import asyncio
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress

import msgspec
from aiohttp import web

from ...backends import BackendError
from ..api.app import ROUTES, create_app
from ..api.errors import ApiError
from ..api.state import State
from ..service import Model
from ..service.group import ModelGroup
from ..settings import BatchSettings, ServeSettings

# An adapter that one line loaded would change the lines around it, and be gone when the batch resumes.
URLS = [path for route in ROUTES if route.body and "lora" not in route.path for path in (route.path, *route.aliases)]

_RETRY_SECONDS = 0.1
_MORE_TRIES = 2  # after a 500
_CLIENT_TIMEOUT = 3600  # the client is this process, which may be paused but never leaves


class Routes:
    def __init__(self, server: web.Server, group: ModelGroup) -> None:
        self._server = server
        self._group = group
        self._retrying = asyncio.Lock()
        self.slots = sum(model.engine.limits.max_num_seqs for model in group.models)

    async def post(self, url: str, body: bytes) -> tuple[int, bytes]:
        """A reply's status and body. What is no fault of the request's is waited out, or raises `BackendError`."""
        status, reply = await self._post_once(url, body)
        for _ in range(_MORE_TRIES):
            if status == 500:
                # A failed step fails all of its requests. They go again in turns, so that one cannot fail the others
                # twice, and so that a backend whose steps all fail is found out before a row blames a request.
                async with self._retrying:
                    status, reply = await self._post_once(url, body)
        return status, reply

    async def _post_once(self, url: str, body: bytes) -> tuple[int, bytes]:
        status, reply = await self._exchange(url, body)
        while status == 429:
            await asyncio.sleep(_RETRY_SECONDS)
            status, reply = await self._exchange(url, body)
        if status == 503 or (status == 500 and self._group.failure):
            raise BackendError(f"{self._group.failure or reply.decode()}; run the batch again to go on")
        return status, reply

    async def _exchange(self, url: str, body: bytes) -> tuple[int, bytes]:
        ours, theirs = socket.socketpair()
        await asyncio.get_running_loop().connect_accepted_socket(self._server, theirs)
        reader, writer = await asyncio.open_connection(sock=ours)
        with closing(writer):
            # In HTTP/1.0 a reply is never chunked, and ends with its connection.
            writer.write(b"POST %b HTTP/1.0\r\nContent-Length: %d\r\n\r\n%b" % (url.encode(), len(body), body))
            head, _, reply = (await reader.read()).partition(b"\r\n\r\n")
        with suppress(msgspec.DecodeError):
            msgspec.json.decode(reply, type=msgspec.Raw)  # only its syntax shows that a long reply is whole
            return int(head.split(maxsplit=2)[1]), reply
        return 500, msgspec.json.encode(ApiError(500, "the reply broke off; the log has the details").body())


@asynccontextmanager
async def open_routes(models: Sequence[BatchSettings]) -> AsyncIterator[Routes]:
    """Load the models, and serve them to this process alone."""
    limit = models[0].max_body_bytes
    state = State(ServeSettings(max_body_bytes=limit, client_timeout=_CLIENT_TIMEOUT, access_log=False))
    group = ModelGroup([Model(settings, metrics=state.metrics) for settings in models])
    runner = web.AppRunner(create_app(state), handler_cancellation=True, access_log=None, shutdown_timeout=1)
    async with AsyncExitStack() as stack:
        stack.push_async_callback(group.close)
        stack.callback(state.pools.stop)
        await group.load()
        state.group = group
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        assert runner.server is not None
        yield Routes(runner.server, group)
