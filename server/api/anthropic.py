"""POST /v1/messages: Anthropic's API."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from aiohttp import web

from ...sampling import InvalidParameterError
from ..service import Admitted, Delta, Model, Request, Usage
from ..service.fields.formats import ResponseFormat
from ..service.fields.messages import Parts, system_text, text_of
from ..service.fields.types import MESSAGES, TOOLS, Name, Stops, Text
from ..service.request import ImagePart
from ..text.chat import Conversation
from ..text.grammars import ToolUse
from ..text.json_reader import JsonError, JsonReader
from ..text.reply_parser import Piece
from . import sse, streaming
from .anthropic_blocks import ToolSpec, Turn
from .bodies import read_body, translate
from .errors import ApiError, PromptTooLongError
from .journal import open_journal
from .replies import json_response, long_json_response
from .state import Answer, admit, generate, model_for, tokens_of

_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    529: "overloaded_error",
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_SIGNATURE = "dW5zaWduZWQ="  # nothing checks it, but clients send back only thinking that has one
_PING = sse.named_event({"type": "ping"})


class ToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"] | None = None
    name: Name | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(msgspec.Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, msgspec.Meta(ge=0)] | None = None


class OutputConfig(msgspec.Struct):
    format: ResponseFormat | None = None
    effort: Name | None = None


class Metadata(msgspec.Struct):
    user_id: Name | None = None


class MessagesBody(msgspec.Struct, kw_only=True):
    model: Name | None = None
    messages: Annotated[list[Turn], MESSAGES]
    system: Text | Parts | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    stop_sequences: Stops | None = None
    stream: bool | None = None
    tools: Annotated[list[ToolSpec], TOOLS] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: ResponseFormat | None = None  # the beta's place for output_config.format
    metadata: Metadata | None = None
    priority: int | None = None
    cache_salt: Name | None = None

    not_offered: ClassVar[dict[str, tuple[Any, ...]]] = {"container": (), "mcp_servers": ()}
    field_names: ClassVar[dict[str, str]] = {"stop": "stop_sequences"}

    def to_request(self) -> Request:
        choice = self.tool_choice or ToolChoice()
        config = self.output_config or OutputConfig()
        field, form = ("output_config", config.format) if config.format else ("output_format", self.output_format)
        tools = [tool for spec in self.tools or () if (tool := spec.to_tool())]
        use = ToolUse(
            tools=[] if choice.type == "none" else tools,
            required=choice.type in ("any", "tool"),
            only=(choice.name or "") if choice.type == "tool" else None,
            parallel=not choice.disable_parallel_tool_use,
        )
        given = text_of(self.system, "system")
        system = system_text(given)
        is_only_billing = given and not system
        messages = [{"role": "system", "content": system}] if self.system and not is_only_billing else []
        images: list[ImagePart] = []
        messages += [message for turn in self.messages for message in turn.for_template(images)]
        prefilled = messages[-1]["role"] == "assistant"
        variables = {
            "enable_thinking": self.thinking and self.thinking.type != "disabled",
            "reasoning_effort": config.effort,
        }
        source = Conversation(
            messages=messages,
            tools=use.tools,
            add_generation_prompt=not prefilled,
            continue_final_message=prefilled,
            variables={name: value for name, value in variables.items() if value is not None},
        )
        sampling = {name: getattr(self, name) for name in ("max_tokens", "temperature", "top_k", "top_p", "seed")}
        return Request(
            model=self.model,
            inputs=[source],
            input_field="messages",
            image_parts=images,
            sampling={name: value for name, value in sampling.items() if value is not None},
            clamps_max_tokens=True,
            stops=self.stop_sequences or (),
            priority=self.priority or 0,
            caller=(self.metadata and self.metadata.user_id) or "",
            cache_salt=self.cache_salt or "",
            output_format=form.to_format(field, is_always_strict=True) if form else None,
            tool_use=use,
            thinking_budget=self.thinking.budget_tokens if self.thinking else None,
            budget_is_a_target=True,
        )


async def messages(http: web.Request) -> Answer:
    """Continue a conversation, in Anthropic's API."""
    body = await read_body(http, MessagesBody)
    model = model_for(http, body.model)
    if body.max_tokens is None:
        raise InvalidParameterError("max_tokens", "max_tokens is required")
    journal = await open_journal(http, body.stream)
    head = {
        "id": f"msg_{next(journal.origin.ids('reply'))}",
        "type": "message",
        "role": "assistant",
        "model": body.model or model.name,
    }
    admitting = admit(http, model, journal.applied(await translate(http, body.to_request)))
    if body.stream:
        return await streaming.respond(http, model, admitting, _Events(head), journal)
    return _whole(http, model, await admitting, head)


async def _whole(http: web.Request, model: Model, admitted: Admitted, head: dict[str, Any]) -> web.StreamResponse:
    async with generate(model, admitted) as reply:
        (choice,) = await reply.whole()
    content: list[dict[str, Any]] = []
    arguments = JsonReader()
    for piece in choice.pieces:
        if piece.kind != "arguments":
            content.append(_block(piece, piece.text))
        else:
            try:
                content[-1]["input"] = arguments.read(piece.text.encode())
            except JsonError:  # where only the call broke off, nothing else says that its input is not simply empty
                if choice.finish_reason != "length":
                    content[-1]["input"] = {"unparsed_arguments": piece.text}
    return await long_json_response(http, {**head, "content": content, **_ending(choice), "usage": _usage(reply.usage)})


async def count_tokens(http: web.Request) -> web.Response:
    """Count a conversation's tokens, in Anthropic's API."""
    body = await read_body(http, MessagesBody)
    (tokens,) = await tokens_of(http, model_for(http, body.model), await translate(http, body.to_request))
    return json_response({"input_tokens": len(tokens)})


def error_body(error: ApiError) -> dict[str, Any]:
    message = str(error)
    if isinstance(error, PromptTooLongError):  # agents look for these very words
        message = f"prompt is too long: {error.needed} tokens > {error.limit} maximum"
    return {"type": "error", "error": {"type": _ERROR_TYPES.get(error.status, "api_error"), "message": message}}


class _Events(streaming.EventWriter):
    """Each run of text or reasoning, and each call, is a content block."""

    def __init__(self, head: dict[str, Any]) -> None:
        self._head = head
        self._has_started = False
        self._index = -1  # of the open content block
        self._kind = ""  # of its pieces; empty before the first

    def events(self, deltas: Sequence[Delta], usage: Usage) -> Iterable[bytes]:
        events = [event for delta in deltas for event in self._of_delta(delta, usage)]
        return map(sse.named_event, events)

    def failed(self, error: ApiError) -> Iterable[bytes]:
        return [sse.named_event(error_body(error))]

    def keep_alive(self) -> Iterable[bytes]:
        return [_PING]

    def _of_delta(self, delta: Delta, usage: Usage) -> Iterator[dict[str, Any]]:
        if not self._has_started:
            self._has_started = True
            empty: dict[str, Any] = {"content": [], "stop_reason": None, "stop_sequence": None}
            yield {"type": "message_start", "message": {**self._head, **empty, "usage": _usage(usage)}}
        for piece in delta.pieces:
            if piece.kind == "call" or piece.kind not in (self._kind, "arguments"):
                yield from _block_end(self._kind, self._index)
                self._index += 1
                self._kind = piece.kind
                yield {"type": "content_block_start", "index": self._index, "content_block": _block(piece, "")}
            if piece.kind != "call":
                yield {"type": "content_block_delta", "index": self._index, "delta": _block_delta(piece)}
        if delta.finish_reason:
            yield from _block_end(self._kind, self._index)
            yield {"type": "message_delta", "delta": _ending(delta), "usage": _usage(usage)}
            yield {"type": "message_stop"}


def _block(piece: Piece, text: str) -> dict[str, Any]:
    if piece.kind == "call":
        return {"type": "tool_use", "id": piece.call_id, "name": piece.text, "input": {}}
    if piece.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": _SIGNATURE if text else ""}
    return {"type": "text", "text": text}


def _block_delta(piece: Piece) -> dict[str, Any]:
    if piece.kind == "arguments":
        return {"type": "input_json_delta", "partial_json": piece.text}
    if piece.kind == "reasoning":
        return {"type": "thinking_delta", "thinking": piece.text}
    return {"type": "text_delta", "text": piece.text}


def _block_end(kind: str, index: int) -> Iterator[dict[str, Any]]:
    if kind == "reasoning":
        delta = {"type": "signature_delta", "signature": _SIGNATURE}
        yield {"type": "content_block_delta", "index": index, "delta": delta}
    if kind:
        yield {"type": "content_block_stop", "index": index}


def _ending(delta: Delta) -> dict[str, Any]:
    reason = "stop_sequence" if delta.stop_string else _STOP_REASONS[delta.finish_reason or "stop"]
    return {"stop_reason": reason, "stop_sequence": delta.stop_string}


def _usage(usage: Usage) -> dict[str, int]:
    """Usage in Anthropic's terms, where `input_tokens` leaves out those that came from the cache."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
    }
