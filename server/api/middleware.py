"""What wraps every route: ids, the log, errors and headers."""

import asyncio
import re
import secrets
import time

from aiohttp import web
from aiohttp.typedefs import Handler

from ..pace import REPORT_HEADER
from .access import OPEN_PATHS, allowed_origin
from .anthropic import error_body as anthropic_error_body
from .errors import as_api_error
from .replies import json_response
from .request_log import Ended, failure_fields, header_fields, log_request
from .state import EXCHANGE, STATE, Exchange


@web.middleware
async def record(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Give a request its id, and count and log it once its response has been sent."""
    offered = request.headers.get("X-Request-Id", "")
    exchange = Exchange(offered if re.fullmatch(r"[\w.:-]{1,128}", offered, re.ASCII) else secrets.token_hex(12))
    EXCHANGE.set(exchange)
    if request.path in OPEN_PATHS:
        return await handler(request)
    state = request.app[STATE]
    start = time.monotonic()
    status = 499  # the client left
    state.open_requests += 1
    try:
        with exchange.scope:
            response = await handler(request)
            status = response.status
            await _send(request, response)
        return response
    finally:
        state.open_requests -= 1
        state.pools.clean_up_after(exchange.size, request.writer.output_size)
        # Never the path itself, of which clients could make any number.
        resource = request.match_info.route.resource
        route = resource.canonical if resource and resource.name != "unknown" else "unknown"
        state.metrics.http_requests.labels(route, status).inc()
        ended = Ended(exchange.id, request.method, route, status, time.monotonic() - start, exchange.outcome)
        span_ids = state.tracer.record(ended, request.headers) if state.tracer else {}
        if state.settings.access_log or ended.has_failed:
            ended.outcome.update(header_fields(request, route == "unknown") | span_ids)
            log_request(ended)


@web.middleware
async def errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Exception as raised:
        error = as_api_error(raised, EXCHANGE.get().field_names)
        EXCHANGE.get().outcome |= failure_fields(error)
        _forget_frames(raised)
        body = anthropic_error_body(error) if request.path.startswith("/v1/messages") else error.body()
        return json_response(body, error.status, error.headers)


async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
    state = request.app[STATE]
    if exchange := EXCHANGE.get(None):
        response.headers["X-Request-Id"] = exchange.id
        if exchange.gate:
            response.headers[REPORT_HEADER] = exchange.gate.pacer.report().encode()
    response.headers["X-Content-Type-Options"] = "nosniff"
    if state.settings.allowed_origins:
        response.headers["Vary"] = "Origin"
    if origin := allowed_origin(request):
        response.headers["Access-Control-Allow-Origin"] = origin
        response.headers["Access-Control-Expose-Headers"] = "X-Request-Id, Retry-After"
    if state.draining:  # so that no client sends its next request down a connection that is about to close
        response.headers["Connection"] = "close"


async def _send(request: web.Request, response: web.StreamResponse) -> None:
    """Send the response within the client timeout. aiohttp would wait for ever on a client that never reads."""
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


def _forget_frames(error: BaseException | None) -> None:
    """Drop an error's tracebacks. They hold the body, often in a cycle that the collector would not visit soon."""
    while error is not None:
        error.__traceback__ = None
        error = error.__context__
