"""POST /v1/chat/completions/render and /v1/completions/render

Routers call these before each request, to send it where its prefix is cached. So they tokenize and check nothing more.
"""

from aiohttp import web

from .bodies import read_body, translate
from .chat import ChatBody
from .completions import CompletionBody
from .replies import lazy_ids, long_json_response
from .state import prompts_of, service_for


async def render_chat(http: web.Request) -> web.StreamResponse:
    """The tokens that this chat request would run."""
    body = await read_body(http, ChatBody)
    (prompt,) = await prompts_of(service_for(http, body.model), await translate(http, body.to_request))
    return await long_json_response(http, {"token_ids": lazy_ids(prompt.tokens)})


async def render_completions(http: web.Request) -> web.StreamResponse:
    """The tokens that this completion request would run, for each of its prompts."""
    body = await read_body(http, CompletionBody)
    prompts = await prompts_of(service_for(http, body.model), await translate(http, body.to_request))
    return await long_json_response(http, [{"token_ids": lazy_ids(prompt.tokens)} for prompt in prompts])
