"""POST /v1/chat/completions/render and /v1/completions/render

Routers call these before each request, to send it where its prefix is cached. So they only tokenize.
"""

from aiohttp import web

from ..service.fields.chat import ChatBody
from ..service.fields.completion import CompletionBody
from .bodies import read_body, translate
from .replies import lazy_ids, long_json_response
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
