"""POST /v1/chat/completions"""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any, ClassVar, Literal, Protocol

import msgspec
from aiohttp import web

from ...sampling import InvalidParameterError
from ..service import Delta, Request, ScoredToken
from ..text.chat import Conversation
from ..text.grammars import ToolUse
from ..text.reply_parser import Piece
from ..text.tokenizer import Tokenizer
from ..text.tools.formats import Tool
from .bodies import read_body
from .common import GenerationBody, answer, envelope, token_label
from .field_types import MESSAGES, TOOLS, Name, Object
from .messages import FunctionCall, FunctionSpec, Message, ToolSpec
from .replies import LazyArray
from .state import Answer, service_for


class NamedChoice(msgspec.Struct):
    function: FunctionCall
    type: Literal["function"] | None = None


class ChatBody(GenerationBody, kw_only=True):
    messages: Annotated[list[Message], MESSAGES]
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, msgspec.Meta(ge=0, le=20)] | None = None
    tools: Annotated[list[ToolSpec], TOOLS] | None = None
    tool_choice: Literal["none", "auto", "required"] | NamedChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Name | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: Object | None = None

    not_offered: ClassVar[dict[str, tuple[Any, ...]]] = {
        **GenerationBody.not_offered,
        "add_special_tokens": (False,),
        "audio": (),
        "chat_template": (),
        "documents": (),
        "echo": (False,),
        "function_call": ("none",),
        "functions": (),
        "modalities": (["text"],),
        "prediction": (),
        "store": (False,),
        "verbosity": ("medium",),
        "web_search_options": (),
    }

    @property
    def field_names(self) -> dict[str, str]:
        return {} if self.max_completion_tokens is None else {"max_tokens": "max_completion_tokens"}

    def to_request(self) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise InvalidParameterError("top_logprobs", "top_logprobs needs logprobs to be true")
        named = self.tool_choice.function.name if isinstance(self.tool_choice, NamedChoice) else None
        use = tool_use(self.tools, self.tool_choice, named, self.parallel_tool_calls)
        sampling = {
            "max_tokens": self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            "logprobs": (self.top_logprobs or 0) if self.logprobs else None,
        }
        source = conversation(self, self.messages, use.tools, effort_variables(self.reasoning_effort))
        return self.request([source], "messages", sampling, tool_use=use)


class TemplateFields(Protocol):
    add_generation_prompt: bool | None
    continue_final_message: bool | None
    chat_template_kwargs: dict[str, Any] | None


def conversation(
    body: TemplateFields, messages: list[Message], tools: Sequence[Tool], variables: dict[str, Any] | None = None
) -> Conversation:
    if body.continue_final_message and body.add_generation_prompt:
        raise InvalidParameterError("continue_final_message", "continue_final_message excludes add_generation_prompt")
    return Conversation(
        messages=[message.for_template() for message in messages],
        tools=tools,
        add_generation_prompt=body.add_generation_prompt is not False and not body.continue_final_message,
        continue_final_message=bool(body.continue_final_message),
        variables={**(variables or {}), **(body.chat_template_kwargs or {})},
    )


def tool_use(
    tools: Sequence[ToolSpec | FunctionSpec] | None, choice: object, named: str | None, parallel: bool | None
) -> ToolUse:
    return ToolUse(
        tools=[] if choice == "none" else [tool.to_tool() for tool in tools or ()],
        required=choice == "required" or named is not None,
        only=named,
        parallel=parallel is not False,
    )


def effort_variables(effort: str | None) -> dict[str, Any]:
    """What templates call the switch for reasoning."""
    return {} if effort is None else {"reasoning_effort": effort, "enable_thinking": effort != "none"}


async def chat_completions(http: web.Request) -> Answer:
    """Continue a conversation."""
    body = await read_body(http, ChatBody)
    service = service_for(http, body.model)
    writer = _Writer(service.text.tokenizer, body)
    head = envelope(service, body.model, "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion")
    return await answer(http, service, body, head, writer.chunk if body.stream else writer.whole)


def logprob_entries(tokenizer: Tokenizer, scored: Iterable[ScoredToken]) -> LazyArray:
    def alternative(token: int, logprob: float) -> dict[str, Any]:
        data = tokenizer.bytes_of(token)
        return {"token": token_label(data), "logprob": logprob, "bytes": list(data)}

    def entry(token: ScoredToken) -> dict[str, Any]:
        assert token.logprobs is not None  # only an echoed token lacks them
        others = [alternative(*other) for other in token.logprobs.top]
        return {**alternative(token.id, token.logprobs.logprob), "top_logprobs": others}

    return LazyArray(entry, scored)


class _Writer:
    def __init__(self, tokenizer: Tokenizer, body: ChatBody) -> None:
        self._tokenizer, self._with_logprobs = tokenizer, body.logprobs
        self._named = isinstance(body.tool_choice, NamedChoice)
        self._calls: dict[int, int] = {}  # for each choice that has begun, how many calls it has made

    def whole(self, choice: Delta) -> dict[str, Any]:
        message = self._message(choice)
        for call in message.get("tool_calls", ()):
            del call["index"]
        content = message.get("content", None if message else "")
        return self._choice(choice, "message", {**message, "role": "assistant", "content": content, "refusal": None})

    def chunk(self, delta: Delta) -> dict[str, Any]:
        opening = {} if delta.index in self._calls else {"role": "assistant", "content": ""}
        return self._choice(delta, "delta", opening | self._message(delta))

    def _message(self, delta: Delta) -> dict[str, Any]:
        self._calls.setdefault(delta.index, 0)
        if delta.parsed is None:
            return {"content": delta.text} if delta.text else {}
        message: dict[str, Any] = {}
        for piece in delta.parsed:
            if piece.kind in ("call", "arguments"):
                self._add_to_calls(message.setdefault("tool_calls", []), delta.index, piece)
        if text := "".join(piece.text for piece in delta.parsed if piece.kind == "text"):
            message["content"] = text
        if reasoning := "".join(piece.text for piece in delta.parsed if piece.kind == "reasoning"):
            message["reasoning"] = message["reasoning_content"] = reasoning  # clients read one name or the other
        return message

    def _add_to_calls(self, calls: list[dict[str, Any]], choice: int, piece: Piece) -> None:
        if piece.kind == "call":
            function = {"name": piece.text, "arguments": ""}
            calls.append({"index": self._calls[choice], "id": piece.call_id, "type": "function", "function": function})
            self._calls[choice] += 1
        elif calls:
            calls[-1]["function"]["arguments"] += piece.text
        else:
            calls.append({"index": self._calls[choice] - 1, "function": {"arguments": piece.text}})

    def _choice(self, delta: Delta, key: str, message: dict[str, Any]) -> dict[str, Any]:
        logprobs = None
        if self._with_logprobs:
            logprobs = {"content": logprob_entries(self._tokenizer, delta.scored), "refusal": None}
        # OpenAI ends a call that the request named with "stop".
        reason = "stop" if self._named and delta.finish_reason == "tool_calls" else delta.finish_reason
        return {"index": delta.index, key: message, "logprobs": logprobs, "finish_reason": reason}
