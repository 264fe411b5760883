"""A relay in the test's own loop, and what stands between it and the workers."""

import itertools
import math
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import aiohttp
from aiohttp import web

from slotserve.server.api.journal import PREFIX
from slotserve.server.relay.relay import Relay
from slotserve.server.settings import RelaySettings
from tests.support.http import connect


@asynccontextmanager
async def relaying(url, **settings):
    async with Relay(RelaySettings(upstream=url, port=0, **settings)) as relay, connect(relay.url, relay) as api:
        yield api


@asynccontextmanager
async def upstream(handler):
    """A server that gives every request to `handler`."""
    runner = web.ServerRunner(web.Server(handler, handler_cancellation=True), shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


class Cutter:
    """Gives requests to the workers in turn. It breaks an answer off `cut()` = (entries, and then bytes) into it."""

    def __init__(self, session, workers):
        self._session, self._workers = session, itertools.cycle(workers)
        self.cut = lambda: (math.inf, 0)
        self.bodies, self.cuts = [], 0

    async def __call__(self, request):
        self.bodies.append(await request.content.read())
        entries, extra = self.cut()
        url = next(self._workers).server.url + request.path
        async with self._session.post(url, data=self.bodies[-1], headers=request.headers) as answer:
            response = web.StreamResponse(status=answer.status, headers={"Content-Type": answer.content_type})
            response.headers.update({name: value for name, value in answer.headers.items() if name.startswith("X-")})
            await response.prepare(request)
            async for line in _lines(answer):
                if entries <= 0 and (extra := extra - len(line)) < 0:
                    self.cuts += 1
                    await response.write(line[:extra])
                    request.transport.close()
                    break
                with suppress(ConnectionError):
                    await response.write(line)
                entries -= line.startswith(PREFIX[1:]) and not line.endswith(b",[]]\n")  # keep-alives do not count
        return response


async def _lines(answer):
    rest = b""
    async for chunk in answer.content.iter_any():
        *lines, rest = (rest + chunk).split(b"\n")
        for line in lines:
            yield line + b"\n"
    if rest:
        yield rest


@asynccontextmanager
async def cut_relay(*workers, **settings):
    """The relay's client, with the cutter as its `cutter`."""
    async with AsyncExitStack() as stack:
        cutter = Cutter(await stack.enter_async_context(aiohttp.ClientSession()), workers)
        api = await stack.enter_async_context(relaying(await stack.enter_async_context(upstream(cutter)), **settings))
        api.cutter = cutter
        yield api
