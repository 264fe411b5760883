"""POST /v1/chat/completions"""

from typing import Annotated, Any, ClassVar, Literal

import msgspec
from aiohttp import web

from ...sampling import InvalidParameterError
from ..service import Delta, Request
from ..text.chat import Conversation
from ..text.tokenizer import Tokenizer
from .bodies import read_body
from .common import GenerationBody, envelope, respond, token_label
from .state import service_for


class Part(msgspec.Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    name: str | None = None

    def for_template(self) -> dict[str, Any]:
        message = {"role": self.role, "content": text_of(self.content, "messages"), "name": self.name}
        return {key: value for key, value in message.items() if value is not None}


class ChatBody(GenerationBody, kw_only=True):
    messages: Annotated[list[Message], msgspec.Meta(min_length=1)]
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, msgspec.Meta(ge=0, le=20)] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    not_offered: ClassVar[dict[str, tuple[Any, ...]]] = {
        **GenerationBody.not_offered,
        "audio": (),
        "chat_template": (),
        "echo": (False,),
        "function_call": ("none",),
        "functions": (),
        "modalities": (["text"],),
        "prediction": (),
        "store": (False,),
        "tool_choice": ("none", "auto"),
        "tools": (),
        "web_search_options": (),
    }

    def to_request(self) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise InvalidParameterError("top_logprobs", "top_logprobs needs logprobs to be true")
        if self.continue_final_message and self.add_generation_prompt:
            raise InvalidParameterError(
                "continue_final_message", "continue_final_message excludes add_generation_prompt"
            )
        conversation = Conversation(
            messages=[message.for_template() for message in self.messages],
            add_generation_prompt=self.add_generation_prompt is not False and not self.continue_final_message,
            continue_final_message=bool(self.continue_final_message),
            variables=self.chat_template_kwargs or {},
        )
        sampling = {
            "max_tokens": self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            "logprobs": (self.top_logprobs or 0) if self.logprobs else None,
        }
        return self.request([conversation], "messages", sampling)


async def chat_completions(http: web.Request) -> web.StreamResponse:
    body = await read_body(http, ChatBody)
    service = service_for(http, body.model)
    writer = _Writer(service.text.tokenizer, bool(body.logprobs))
    head = envelope(service, "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion")
    return await respond(http, service, body, body.to_request(), head, writer.chunk if body.stream else writer.whole)


def text_of(content: str | list[Part] | None, field: str) -> str:
    if not isinstance(content, list):
        return content or ""
    texts = []
    for part in content:
        text = part.refusal if part.type == "refusal" else part.text
        if text is None:
            raise InvalidParameterError(
                field, f"a content part of type {part.type!r} has no text; only text is supported"
            )
        texts.append(text)
    return "\n".join(texts)


class _Writer:
    def __init__(self, tokenizer: Tokenizer, with_logprobs: bool) -> None:
        self._tokenizer, self._with_logprobs = tokenizer, with_logprobs
        self._started: set[int] = set()

    def whole(self, choice: Delta) -> dict[str, Any]:
        return self._choice(choice, "message", {"role": "assistant", "content": choice.text, "refusal": None})

    def chunk(self, delta: Delta) -> dict[str, Any]:
        message = {"content": delta.text} if delta.text else {}
        if delta.index not in self._started:
            self._started.add(delta.index)
            message = {"role": "assistant", "content": delta.text}
        return self._choice(delta, "delta", message)

    def _choice(self, delta: Delta, key: str, message: dict[str, Any]) -> dict[str, Any]:
        logprobs = self._logprobs(delta) if self._with_logprobs else None
        return {"index": delta.index, key: message, "logprobs": logprobs, "finish_reason": delta.finish_reason}

    def _logprobs(self, delta: Delta) -> dict[str, Any]:
        content = [
            {**self._entry(token.id, scores.logprob), "top_logprobs": [self._entry(*other) for other in scores.top]}
            for token in delta.scored
            if (scores := token.logprobs)
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        data = self._tokenizer.bytes_of(token)
        return {"token": token_label(data), "logprob": logprob, "bytes": list(data)}
