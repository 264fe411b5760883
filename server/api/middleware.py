"""What wraps every route: ids, the log, errors, API keys and CORS."""

import asyncio
import hmac
import logging
import re
import secrets
import time

from aiohttp import web
from aiohttp.typedefs import Handler

from .anthropic import error_body as anthropic_error_body
from .bodies import json_response
from .errors import ApiError, as_api_error
from .state import EXCHANGE, STATE, Exchange

OPEN_PATHS = frozenset({"/", "/health", "/livez", "/metrics", "/openapi.json"})  # they need no key, and are not logged

logger = logging.getLogger(__name__)


@web.middleware
async def record(request: web.Request, handler: Handler) -> web.StreamResponse:
    offered = request.headers.get("X-Request-Id", "")
    exchange = Exchange(offered if re.fullmatch(r"[\w.:-]{1,128}", offered, re.ASCII) else secrets.token_hex(12))
    EXCHANGE.set(exchange)
    if request.path in OPEN_PATHS:
        return await handler(request)
    state, start = request.app[STATE], time.monotonic()
    status = 499  # the client left
    state.open_requests += 1
    try:
        response = await handler(request)
        status = response.status
        await _send(request, response)
        return response
    finally:
        state.open_requests -= 1
        resource = request.match_info.route.resource
        route = resource.canonical if resource else "unknown"  # never the path itself, which is the client's text
        state.metrics.http_requests.labels(route, status).inc()
        logger.info("%s %s %d %.3fs%s", exchange.id, route, status, time.monotonic() - start, exchange.outcome)


@web.middleware
async def errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Exception as raised:
        error = as_api_error(raised)
        body = anthropic_error_body(error) if request.path.startswith("/v1/messages") else error.body()
        return json_response(body, error.status, error.headers)


@web.middleware
async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
    if request.method == "OPTIONS" and _allowed_origin(request):
        asked = re.findall(r"[\w-]+", request.headers.get("Access-Control-Request-Headers", ""), re.ASCII)
        headers = {"Access-Control-Allow-Methods": "GET, POST", "Access-Control-Allow-Headers": ", ".join(asked)}
        return web.Response(status=204, headers={**headers, "Access-Control-Max-Age": "600"})
    if (keys := request.app[STATE].settings.api_key) and request.path not in OPEN_PATHS:
        scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
        offered = {bearer.strip() if scheme.lower() == "bearer" else "", request.headers.get("X-Api-Key", "")}
        matches = [index for index, key in enumerate(keys) if any(_same(key, one) for one in offered)]
        if not matches:
            error = ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
            error.headers["WWW-Authenticate"] = "Bearer"
            raise error
        EXCHANGE.get().key_name = f"key {matches[0]}"
    return await handler(request)


async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
    state = request.app[STATE]
    if exchange := EXCHANGE.get(None):
        response.headers["X-Request-Id"] = exchange.id
    response.headers["X-Content-Type-Options"] = "nosniff"
    if state.settings.allowed_origins:
        response.headers["Vary"] = "Origin"
    if origin := _allowed_origin(request):
        response.headers["Access-Control-Allow-Origin"] = origin
        response.headers["Access-Control-Expose-Headers"] = "X-Request-Id, Retry-After"
    if state.draining:  # so that no client sends its next request down a connection that is about to close
        response.headers["Connection"] = "close"


async def _send(request: web.Request, response: web.StreamResponse) -> None:
    """Sent here, and not by aiohttp afterwards, so that a client who never reads cannot hold the reply for ever."""
    transport = request.transport
    if transport is None or transport.is_closing():
        return
    low, high = transport.get_write_buffer_limits()
    try:
        await response.prepare(request)
        transport.set_write_buffer_limits(0)  # so that write_eof waits for the last byte
        await asyncio.wait_for(response.write_eof(), request.app[STATE].settings.client_timeout)
    except (asyncio.TimeoutError, ConnectionError):
        transport.abort()
    if not transport.is_closing():
        transport.set_write_buffer_limits(high, low)


def _allowed_origin(request: web.Request) -> str | None:
    allowed, origin = request.app[STATE].settings.allowed_origins, request.headers.get("Origin")
    return origin if origin in allowed else "*" if origin and "*" in allowed else None


def _same(key: str, offered: str) -> bool:
    return hmac.compare_digest(key.encode(errors="surrogateescape"), offered.encode(errors="surrogateescape"))
