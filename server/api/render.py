"""POST /v1/chat/completions/render and /v1/completions/render

Routers call these before each request, to send it where its prefix is cached. So they tokenize and check nothing more.
"""

from aiohttp import web

from .bodies import json_response, read_body
from .chat import ChatBody
from .completions import CompletionBody
from .state import prompts_of, service_for


async def render_chat(http: web.Request) -> web.Response:
    """The tokens that this chat request would run."""
    body = await read_body(http, ChatBody)
    (prompt,) = await prompts_of(service_for(http, body.model), body.to_request())
    return json_response({"token_ids": prompt.tokens})


async def render_completions(http: web.Request) -> web.Response:
    """The tokens that this completion request would run, for each of its prompts."""
    body = await read_body(http, CompletionBody)
    prompts = await prompts_of(service_for(http, body.model), body.to_request())
    return json_response([{"token_ids": prompt.tokens} for prompt in prompts])
