"""The routes."""

from functools import cache

from aiohttp import web

from . import (
    adapters,
    anthropic,
    chat,
    completions,
    embeddings,
    middleware,
    playground,
    render,
    responses,
    status,
    tokens,
)
from .bodies import json_response
from .openapi import Route, describe
from .state import STATE, State


async def openapi(http: web.Request) -> web.Response:
    """This description."""
    return json_response(_description())


ROUTES = [
    Route("/v1/chat/completions", chat.chat_completions, chat.ChatBody, streams=True),
    Route("/v1/completions", completions.completions, completions.CompletionBody, streams=True),
    Route("/v1/chat/completions/render", render.render_chat, chat.ChatBody),
    Route("/v1/completions/render", render.render_completions, completions.CompletionBody),
    Route("/v1/responses", responses.responses, responses.ResponsesBody, streams=True),
    Route("/v1/messages", anthropic.messages, anthropic.MessagesBody, streams=True),
    Route("/v1/messages/count_tokens", anthropic.count_tokens, anthropic.MessagesBody),
    Route("/v1/embeddings", embeddings.embeddings, embeddings.EmbeddingBody),
    Route("/v1/load_lora_adapter", adapters.load_adapter, adapters.LoadAdapterBody),
    Route("/v1/unload_lora_adapter", adapters.unload_adapter, adapters.UnloadAdapterBody),
    Route("/tokenize", tokens.tokenize, tokens.TokenizeBody),
    Route("/detokenize", tokens.detokenize, tokens.DetokenizeBody),
    Route("/v1/models", status.models),
    Route("/v1/models/{name:.+}", status.model),
    Route("/health", status.health),
    Route("/livez", status.livez),
    Route("/metrics", status.metrics),
    Route("/openapi.json", openapi),
    Route("/", playground.page),
]


def create_app(state: State) -> web.Application:
    app = web.Application(
        middlewares=[middleware.record, middleware.errors_as_json, middleware.guard],
        client_max_size=state.settings.max_body_bytes,
    )
    app[STATE] = state
    app.on_response_prepare.append(middleware.add_headers)
    app.add_routes((web.post if route.body else web.get)(route.path, route.handler) for route in ROUTES)
    return app


@cache
def _description() -> dict[str, object]:
    return describe(ROUTES, middleware.OPEN_PATHS)
