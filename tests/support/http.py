"""A server in the test's own loop, and a plain client that shows the bytes on the wire."""

import asyncio
import json
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import aiohttp

from slotserve.server import Server, ServeSettings

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HI = [{"role": "user", "content": "Hi"}]


def _refuse_constant(name):
    raise AssertionError(f"{name} is not JSON")


def strict_json(text):
    return json.loads(text, parse_constant=_refuse_constant)


class Api:
    def __init__(self, session, server=None):
        self.session, self.server = session, server

    @property
    def scheduler(self):
        return self.server.state.model.engine.scheduler

    async def post(self, path, *, status=200, headers=None, **body):
        async with self.session.post(path, json=body, headers=headers) as response:
            assert response.status == status, await response.text()
            return strict_json(await response.text())

    async def error(self, path, *, status=400, **body):
        error = (await self.post(path, status=status, **body))["error"]
        assert error.keys() == {"message", "type", "param", "code"}
        return error

    async def stream(self, path, **body):
        async with self.session.post(path, json={**body, "stream": True}) as response:
            assert (response.status, response.content_type) == (200, "text/event-stream"), await response.text()
            *events, done, rest = (await response.text()).split("\n\n")
        assert (done, rest) == ("data: [DONE]", ""), done
        return [strict_json(event.removeprefix("data: ")) for event in events if not event.startswith(":")]

    async def named_events(self, path, **body):
        async with self.session.post(path, json={**body, "stream": True}) as response:
            assert response.status == 200, await response.text()
            events = [event.split("\n") for event in (await response.text()).split("\n\n")[:-1] if event[0] != ":"]
        payloads = [strict_json(data.removeprefix("data: ")) for _, data in events]
        assert [name for name, _ in events] == [f"event: {payload['type']}" for payload in payloads]
        return [payload for payload in payloads if payload["type"] != "ping"]


@asynccontextmanager
async def connect(url, server=None):
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=120)
    async with aiohttp.ClientSession(url, connector=connector, timeout=timeout) as session:
        yield Api(session, server)


@asynccontextmanager
async def serving(model, backend=None, **settings):
    settings = ServeSettings(model=str(model), port=0, backend="cpu", **settings)
    async with Server(settings, backend=backend) as server, connect(server.url, server) as api:
        yield api


@asynccontextmanager
async def raw_connection(api):
    reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(api.server.url).port)
    try:
        yield reader, writer
    finally:
        writer.transport.abort()


async def until(condition, seconds=20):
    for _ in range(seconds * 100):
        if condition():
            return
        await asyncio.sleep(0.01)
    raise AssertionError("the condition never held")
