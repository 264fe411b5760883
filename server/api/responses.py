"""POST /v1/responses, without stored state."""

from collections.abc import AsyncGenerator
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from aiohttp import web

from ..service import Admitted, Model, Request
from ..service.fields.chat import effort_variables, tool_use
from ..service.fields.formats import ResponseFormat
from ..service.fields.messages import FunctionSpec, Parts, call_for_template, text_of
from ..service.fields.types import ITEMS, MESSAGES, TOOLS, Name, Text
from ..text.chat import Conversation
from . import sse
from .bodies import read_body, translate
from .replies import long_json_response, paced
from .response_events import ResponseBuilder
from .state import Answer, admit, generate, keep, model_for

_LOGPROBS = "message.output_text.logprobs"


class Item(msgspec.Struct):
    type: Literal["message", "function_call", "function_call_output", "reasoning"] | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Text | Parts | None = None
    call_id: Text | None = None
    name: Name | None = None
    arguments: Text | None = None
    output: Text | Parts | None = None

    @property
    def is_assistants(self) -> bool:
        return self.role == "assistant" if self.type in ("message", None) else self.type != "function_call_output"

    def for_template(self) -> dict[str, Any]:
        """The template's message for an item that is not the assistant's."""
        if self.type == "function_call_output":
            return {"role": "tool", "tool_call_id": self.call_id or "", "content": text_of(self.output, "input")}
        return {"role": self.role or "user", "content": text_of(self.content, "input")}


class FunctionTool(FunctionSpec):
    type: Literal["function"] | None = None

    def __post_init__(self) -> None:
        self.type = "function"  # the response repeats it


class FunctionChoice(msgspec.Struct):
    name: Name
    type: Literal["function"] | None = None

    def __post_init__(self) -> None:
        self.type = "function"  # the response repeats it


class TextConfig(msgspec.Struct):
    format: ResponseFormat | None = None
    verbosity: Literal["medium"] | None = None


class ReasoningConfig(msgspec.Struct):
    effort: Name | None = None


class ResponsesBody(msgspec.Struct, kw_only=True):
    model: Name | None = None
    input: Text | Annotated[list[Item], MESSAGES]
    instructions: Text | None = None
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    top_logprobs: Annotated[int, msgspec.Meta(ge=0, le=20)] | None = None
    include: Annotated[list[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]], ITEMS] | None = (
        None
    )
    stream: bool | None = None
    tools: Annotated[list[FunctionTool], TOOLS] | None = None
    tool_choice: Literal["none", "auto", "required"] | FunctionChoice | None = None
    parallel_tool_calls: bool | None = None
    text: TextConfig | None = None
    reasoning: ReasoningConfig | None = None
    metadata: Annotated[dict[Name, Text], ITEMS] | None = None
    user: Name | None = None
    priority: int | None = None
    cache_salt: Name | None = None

    not_offered: ClassVar[dict[str, tuple[Any, ...]]] = {
        "background": (False,),
        "conversation": (),
        "max_tool_calls": (),
        "previous_response_id": (),
        "prompt": (),
        "store": (False,),
        "truncation": ("disabled",),
    }
    field_names: ClassVar[dict[str, str]] = {
        "logprobs": "top_logprobs",
        "max_tokens": "max_output_tokens",
        "messages": "input",
    }

    def to_request(self) -> Request:
        named = self.tool_choice.name if isinstance(self.tool_choice, FunctionChoice) else None
        use = tool_use(self.tools, self.tool_choice, named, self.parallel_tool_calls)
        variables = effort_variables(self.reasoning.effort if self.reasoning else None)
        sampling = {name: getattr(self, name) for name in ("temperature", "top_p", "top_k", "seed")}
        sampling["max_tokens"] = self.max_output_tokens
        sampling["logprobs"] = self.top_logprobs or (0 if _LOGPROBS in (self.include or ()) else None)
        return Request(
            model=self.model,
            inputs=[Conversation(messages=self._messages(), tools=use.tools, variables=variables)],
            input_field="input",
            sampling={name: value for name, value in sampling.items() if value is not None},
            priority=self.priority or 0,
            caller=self.user or "",
            cache_salt=self.cache_salt or "",
            output_format=self.text.format.to_format("text") if self.text and self.text.format else None,
            tool_use=use,
        )

    def echoed(self) -> dict[str, msgspec.Raw]:
        """The settings that a response repeats, already encoded."""
        names = ("instructions", "max_output_tokens", "temperature", "top_p", "metadata")
        settings = {
            **{name: getattr(self, name) for name in names},
            "tools": self.tools or [],
            "tool_choice": self.tool_choice or "auto",
            "parallel_tool_calls": self.parallel_tool_calls is not False,
        }
        return {name: msgspec.Raw(msgspec.json.encode(value)) for name, value in settings.items()}

    def _messages(self) -> list[dict[str, Any]]:
        """The input as a template's messages. The several items of an assistant's turn become one."""
        messages: list[dict[str, Any]] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        items = [Item(content=self.input)] if isinstance(self.input, str) else self.input
        for is_assistants, group in groupby(items, key=lambda item: item.is_assistants):
            run = list(group)
            messages += [_assistant_turn(run)] if is_assistants else [item.for_template() for item in run]
        return messages


def _assistant_turn(items: list[Item]) -> dict[str, Any]:
    def text(*types: str | None) -> str:
        return "".join(text_of(item.content, "input") for item in items if item.type in types)

    turn: dict[str, Any] = {"role": "assistant", "content": text("message", None)}
    if any(item.type == "reasoning" for item in items):
        turn["reasoning_content"] = text("reasoning")
    if calls := [item for item in items if item.type == "function_call"]:
        turn["tool_calls"] = [call_for_template(call.call_id or "", call.name or "", call.arguments) for call in calls]
    return turn


async def responses(http: web.Request) -> Answer:
    """Make a response. Nothing is stored."""
    body = await read_body(http, ResponsesBody)
    model = model_for(http, body.model)
    admitted = await admit(http, model, await translate(http, body.to_request))
    echoed = await translate(http, body.echoed)
    keep(http, sum(map(len, echoed.values())))
    builder = ResponseBuilder(model.text.tokenizer, {"model": body.model or model.name, **echoed})
    if body.stream:
        return sse.respond(http, _events(model, admitted, builder), builder.failed)
    return _whole(http, model, admitted, builder)


async def _whole(http: web.Request, model: Model, admitted: Admitted, builder: ResponseBuilder) -> web.StreamResponse:
    async with generate(model, admitted) as reply:
        (choice,) = await reply.whole()
    builder.add(choice, reply.usage)
    return await long_json_response(http, builder.response)


async def _events(model: Model, admitted: Admitted, builder: ResponseBuilder) -> AsyncGenerator[bytes, None]:
    async with generate(model, admitted) as reply:
        async for (delta,) in reply:
            async for chunk in paced(builder.add(delta, reply.usage)):
                yield chunk
