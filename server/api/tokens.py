"""POST /tokenize and /detokenize"""

import asyncio
from typing import Annotated, Any

import msgspec
from aiohttp import web

from ...sampling import InvalidParameterError
from ...sampling.params import check_token_ids
from ..service import Request
from ..service.request import Input
from .bodies import json_response, read_body
from .chat import conversation
from .messages import MAX_MESSAGES, MAX_TOOLS, Message, ToolSpec
from .state import prompts_of, service_for

_MAX_TOKENS = 2**20


class TokenizeBody(msgspec.Struct, kw_only=True):
    model: str | None = None
    prompt: str | None = None
    messages: Annotated[list[Message], msgspec.Meta(min_length=1, max_length=MAX_MESSAGES)] | None = None
    tools: Annotated[list[ToolSpec], msgspec.Meta(max_length=MAX_TOOLS)] | None = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    return_token_strs: bool | None = None


class DetokenizeBody(msgspec.Struct, kw_only=True):
    model: str | None = None
    tokens: Annotated[list[int], msgspec.Meta(max_length=_MAX_TOKENS)]


async def tokenize(http: web.Request) -> web.Response:
    """The tokens of a prompt, or of messages in the chat template."""
    body = await read_body(http, TokenizeBody)
    service = service_for(http, body.model)
    source: Input
    if body.messages is not None and body.prompt is None:
        if body.add_special_tokens:
            raise InvalidParameterError("add_special_tokens", "add_special_tokens is not supported with messages")
        source, field = conversation(body, body.messages, [tool.to_tool() for tool in body.tools or ()]), "messages"
    elif body.prompt is not None and body.messages is None:
        source, field = body.prompt, "prompt"
    else:
        raise InvalidParameterError("prompt", "give either prompt or messages")
    special = body.add_special_tokens is not False
    (prompt,) = await prompts_of(
        service, Request(inputs=[source], input_field=field, sampling={}, add_special_tokens=special)
    )
    names = list(map(service.text.tokenizer.inner.id_to_token, prompt.tokens)) if body.return_token_strs else None
    limit = service.engine.limits.max_model_len
    return json_response(
        {"count": len(prompt.tokens), "max_model_len": limit, "tokens": prompt.tokens, "token_strs": names}
    )


async def detokenize(http: web.Request) -> web.Response:
    """The text of some tokens."""
    body = await read_body(http, DetokenizeBody)
    service = service_for(http, body.model)

    def decode() -> str:
        check_token_ids("tokens", body.tokens, service.engine.limits.vocab_size)
        return str(service.text.tokenizer.inner.decode_batch([body.tokens], skip_special_tokens=False)[0])

    return json_response({"prompt": await asyncio.to_thread(decode)})
