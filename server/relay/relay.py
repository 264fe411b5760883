"""The relay's life and its routes."""

import asyncio
import logging
from contextlib import AsyncExitStack
from functools import partial
from urllib.parse import quote

from aiohttp import web

from ..api.app import RELAYED, ROUTES, create_app
from ..api.errors import DrainingError
from ..api.intake import Intake
from ..api.listener import listen
from ..api.openapi import Route
from ..api.replies import json_response
from ..api.state import STATE, Answer, State, keep
from ..settings import RelaySettings
from .call import Call
from .stream import RelayedStream
from .upstream import Upstream
from .whole import relay_whole

_OWN = ("/livez", "/metrics", "/version")
_FORWARDED = (
    "/v1/chat/completions /v1/completions /v1/responses /v1/messages /v1/messages/count_tokens /v1/embeddings "
    "/v1/rerank /v1/score /classify /tokenize /detokenize /v1/models /v1/models/{name:.+}"
).split()

logger = logging.getLogger(__name__)


class Relay:
    """`async with Relay(settings) as relay` listens. The scope's end gives open streams an error event."""

    def __init__(self, settings: RelaySettings) -> None:
        self._settings = settings
        self.state = State(settings, takes_proofs=False)
        self.state.intake = Intake(settings.max_body_bytes, settings.client_timeout, settings.max_held_bytes)
        self.url = ""

    async def __aenter__(self) -> "Relay":
        routes = [Route("/health", health), *(route for route in ROUTES if route.path in _OWN)]
        routes += [self._forwarding(route) for route in ROUTES if route.path in _FORWARDED]
        async with AsyncExitStack() as stack:
            stack.callback(self.state.pools.stop)
            self._upstream = Upstream(self._settings, self.state.metrics.registry)
            stack.push_async_callback(self._upstream.close)
            self.url = await listen(create_app(self.state, routes), stack)
            stack.push_async_callback(self._upstream.close)  # first, while its streams can still be told
            self._cleanup = stack.pop_all()
        logger.info("listening on %s, and relaying to %s", self.url, self._upstream.url)
        logger.info("ready: the relay at %s/v1", self.url)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._cleanup.aclose()

    async def wait(self) -> None:
        await asyncio.Event().wait()

    async def drain(self) -> None:
        logger.info("draining")
        await self.state.drain()

    def _forwarding(self, route: Route) -> Route:
        aliases = [alias for alias in route.aliases if not alias.startswith(RELAYED)]
        return route._replace(handler=partial(self._forward, route), aliases=aliases)

    async def _forward(self, route: Route, http: web.Request) -> Answer:
        if self.state.refusing:
            raise DrainingError("relay")
        name = http.match_info.get("name")
        call = Call(http, f"/v1/models/{quote(name, safe='')}" if name else route.path)
        if route.body:
            async with self.state.intake.receive(http) as data:
                keep(http, len(data))
                call.take_body(bytes(data), generates=route.streams)
        if call.streams:
            return RelayedStream(http, self._upstream, call).send()
        return relay_whole(http, self._upstream, call)


async def health(http: web.Request) -> web.Response:
    """Readiness: 200 unless the relay is draining."""
    if http.app[STATE].draining:
        raise DrainingError("relay")
    return json_response({"status": "ok"})
