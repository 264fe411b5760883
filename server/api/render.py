"""POST /v1/chat/completions/render, /v1/completions/render and /v1/responses/render

Routers call these before each request, to send it where its prefix is cached. So they only tokenize.
"""

from aiohttp import web

from ..service.fields.chat import ChatBody
from ..service.fields.completion import CompletionBody
from .bodies import read_body, translate
from .replies import lazy_ids, long_json_response
from .responses import ResponsesBody
from .state import Answer, model_for, tokens_of


async def render_chat(http: web.Request) -> Answer:
    """The tokens that this chat request would run."""
    body = await read_body(http, ChatBody)
    (prompt,) = await tokens_of(http, model_for(http, body.model), await translate(http, body.to_request))
    return long_json_response(http, {"token_ids": lazy_ids(prompt)})


async def render_completions(http: web.Request) -> Answer:
    """The tokens that this completion request would run, for each of its prompts."""
    body = await read_body(http, CompletionBody)
    prompts = await tokens_of(http, model_for(http, body.model), await translate(http, body.to_request))
    return long_json_response(http, [{"token_ids": lazy_ids(prompt)} for prompt in prompts])


async def render_responses(http: web.Request) -> Answer:
    """The tokens that this request for a response would run."""
    body = await read_body(http, ResponsesBody)
    request = await translate(http, lambda: body.to_request(body.to_toolbox()))
    (prompt,) = await tokens_of(http, model_for(http, body.model), request)
    return long_json_response(http, {"token_ids": lazy_ids(prompt)})
