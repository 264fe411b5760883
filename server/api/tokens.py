"""POST /tokenize and /detokenize"""

from typing import Annotated, ClassVar

import msgspec
from aiohttp import web

from ...sampling import InvalidParameterError
from ..service import Request
from ..service.fields.chat import conversation
from ..service.fields.messages import Message, ToolSpec
from ..service.fields.types import MESSAGES, TOOLS, Name, Object, Text
from ..service.request import ImagePart, Input
from .bodies import read_body, translate
from .replies import LazyArray, lazy_ids, long_json_response
from .state import Answer, keep, model_for, tokens_of

_MAX_TOKENS = 2**20


class TokenizeBody(msgspec.Struct, kw_only=True):
    model: Name | None = None
    prompt: Text | None = None
    messages: Annotated[list[Message], MESSAGES] | None = None
    tools: Annotated[list[ToolSpec], TOOLS] | None = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: Object | None = None
    return_token_strs: bool | None = None

    def to_request(self) -> Request:
        source: Input
        images: list[ImagePart] = []
        if self.messages is not None and self.prompt is None:
            if self.add_special_tokens:
                raise InvalidParameterError("add_special_tokens", "add_special_tokens is not supported with messages")
            turns = [message.for_template(images) for message in self.messages]
            source = conversation(self, turns, [tool.to_tool() for tool in self.tools or ()])
        elif self.prompt is not None and self.messages is None:
            source = self.prompt
        else:
            raise InvalidParameterError("prompt", "give either prompt or messages")
        field = "prompt" if self.messages is None else "messages"
        special = self.add_special_tokens is not False
        return Request(inputs=[source], input_field=field, sampling={}, add_special_tokens=special, image_parts=images)


class DetokenizeBody(msgspec.Struct, kw_only=True):
    model: Name | None = None
    tokens: Annotated[list[int], msgspec.Meta(max_length=_MAX_TOKENS)]

    takes_token_ids: ClassVar[bool] = True


async def tokenize(http: web.Request) -> Answer:
    """The tokens of a prompt, or of messages in the chat template."""
    body = await read_body(http, TokenizeBody)
    model = model_for(http, body.model)
    (tokens,) = await tokens_of(http, model, await translate(http, body.to_request))
    names = LazyArray(model.text.tokenizer.inner.id_to_token, tokens, at_once=1024)
    reply = {
        "count": len(tokens),
        "max_model_len": model.engine.limits.max_model_len,
        "tokens": lazy_ids(tokens),
        "token_strs": names if body.return_token_strs else None,
    }
    return long_json_response(http, reply)


async def detokenize(http: web.Request) -> Answer:
    """The text of some tokens."""
    body = await read_body(http, DetokenizeBody)
    text = await model_for(http, body.model).detokenize(body.tokens)
    keep(http, 3 * len(text))  # as text, as JSON, and in the socket's buffer
    return long_json_response(http, {"prompt": text})
