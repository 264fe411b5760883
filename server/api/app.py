"""The routes."""

from collections.abc import Sequence
from functools import cache

from aiohttp import HttpVersion11, web
from aiohttp.typedefs import Handler

from ..service.fields.chat import ChatBody
from ..service.fields.completion import CompletionBody
from ..service.fields.scoring import ClassifyBody, RerankBody, ScoreBody
from ..settings import ServeSettings
from . import (
    access,
    adapters,
    anthropic,
    chat,
    completions,
    embeddings,
    kv_events,
    middleware,
    playground,
    render,
    responses,
    scoring,
    status,
    tokens,
)
from .errors import ApiError
from .openapi import Route, describe
from .replies import json_response
from .state import EXCHANGE, STATE, State


async def openapi(http: web.Request) -> web.Response:
    """This description."""
    return json_response(_description())


# The router rewrites the bodies of the routes that it knows. Under this prefix, a relay gets them past it as they are.
RELAYED = "/relayed"

ROUTES = [
    Route(
        "/v1/chat/completions",
        chat.chat_completions,
        ChatBody,
        streams=True,
        aliases=[f"{RELAYED}/v1/chat/completions"],
    ),
    Route(
        "/v1/completions", completions.completions, CompletionBody, streams=True, aliases=[f"{RELAYED}/v1/completions"]
    ),
    Route("/v1/chat/completions/render", render.render_chat, ChatBody),
    Route("/v1/completions/render", render.render_completions, CompletionBody),
    Route("/v1/responses", responses.responses, responses.ResponsesBody, streams=True),
    Route("/v1/responses/render", render.render_responses, responses.ResponsesBody),
    Route("/v1/messages", anthropic.messages, anthropic.MessagesBody, streams=True),
    Route("/v1/messages/count_tokens", anthropic.count_tokens, anthropic.MessagesBody),
    Route("/v1/embeddings", embeddings.embeddings, embeddings.EmbeddingBody, aliases=[f"{RELAYED}/v1/embeddings"]),
    Route("/v1/rerank", scoring.rerank, RerankBody, aliases=("/rerank", "/v2/rerank", f"{RELAYED}/v1/rerank")),
    Route("/v1/score", scoring.score, ScoreBody, aliases=("/score",)),
    Route("/classify", scoring.classify, ClassifyBody),
    Route("/v1/load_lora_adapter", adapters.load_adapter, adapters.LoadAdapterBody),
    Route("/v1/unload_lora_adapter", adapters.unload_adapter, adapters.UnloadAdapterBody),
    Route("/tokenize", tokens.tokenize, tokens.TokenizeBody),
    Route("/detokenize", tokens.detokenize, tokens.DetokenizeBody),
    Route("/v1/models", status.models),
    Route("/v1/models/{name:.+}", status.model),
    Route("/health", status.health),
    Route("/livez", status.livez),
    Route("/metrics", status.metrics),
    Route("/get_server_info", kv_events.server_info),
    Route("/kv_event_sources", kv_events.kv_event_sources),
    Route("/version", status.version),
    Route("/openapi.json", openapi),
    Route("/", playground.page, aliases=playground.ASSET_PATHS),
]


def create_app(state: State, routes: Sequence[Route] = ROUTES) -> web.Application:
    app = web.Application(middlewares=[middleware.record, middleware.errors_as_json, access.guard])
    app[STATE] = state
    app.on_response_prepare.append(middleware.add_headers)
    app.add_routes(
        (web.post if route.body else web.get)(path, _handler(route), expect_handler=_expect)
        for route in routes
        for path in (route.path, *route.aliases)
    )
    if isinstance(state.settings, ServeSettings) and state.settings.kv_transfer_secret:
        from .kv_transfer import PATH, kv_transfer

        app.router.add_post(PATH, kv_transfer, name=access.SIGNED_ROUTE, expect_handler=_expect)
    app.router.add_route("*", "/{path:(?s:.*)}", _unknown, name="unknown", expect_handler=_expect)
    return app


def _handler(route: Route) -> Handler:
    """Wrap a route, so that the memory claimed for its body is given back before its `Answer` is awaited."""

    async def handle(http: web.Request) -> web.StreamResponse:
        with EXCHANGE.get().body_scope:
            answer = await route.handler(http)
        return answer if isinstance(answer, web.StreamResponse) else await answer

    return handle


async def _unknown(http: web.Request) -> web.Response:
    """Answer 404 or 405. aiohttp's own handlers for those would not use `_expect`."""
    for resource in http.app.router.resources():
        if resource.name != "unknown" and (methods := (await resource.resolve(http))[1]):
            raise web.HTTPMethodNotAllowed(http.method, methods)
    raise web.HTTPNotFound


async def _expect(http: web.Request) -> web.Response | None:
    """Answer an Expect header. aiohttp's own handler quotes the header, and fails if that is not UTF-8."""
    if http.version < HttpVersion11:
        return None
    if http.headers["Expect"].lower() != "100-continue":
        return json_response(ApiError(417, "Expect takes only 100-continue").body(), 417)
    await http.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    http.writer.output_size = 0  # or aiohttp would think that the response had begun
    return None


@cache
def _description() -> dict[str, object]:
    return describe(ROUTES, access.OPEN_PATHS)
