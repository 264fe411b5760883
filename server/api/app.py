"""The routes, and what wraps them all."""

from aiohttp import web
from aiohttp.typedefs import Handler

from . import status
from .bodies import json_response
from .chat import chat_completions
from .completions import completions
from .errors import as_api_error
from .state import STATE, State

MAX_BODY_BYTES = 8 * 2**20


def create_app(state: State) -> web.Application:
    app = web.Application(middlewares=[_errors_as_json], client_max_size=MAX_BODY_BYTES)
    app[STATE] = state
    app.add_routes(
        [
            web.post("/v1/chat/completions", chat_completions),
            web.post("/v1/completions", completions),
            web.get("/v1/models", status.models),
            web.get("/v1/models/{name:.+}", status.model),
            web.get("/health", status.health),
        ]
    )
    return app


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Exception as raised:
        error = as_api_error(raised)
        return json_response(error.body(), error.status, error.headers)
