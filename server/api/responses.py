"""POST /v1/responses, without stored state."""

from collections.abc import AsyncGenerator
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from aiohttp import web

from ..service import Request, Service
from ..text.chat import Conversation
from . import sse
from .bodies import json_response, read_body
from .chat import effort_variables, tool_use
from .formats import ResponseFormat
from .messages import MAX_MESSAGES, MAX_TOOLS, FunctionSpec, Part, call_for_template, text_of
from .response_events import ResponseBuilder
from .state import generate, service_for

_LOGPROBS = "message.output_text.logprobs"


class Item(msgspec.Struct):
    type: Literal["message", "function_call", "function_call_output", "reasoning"] | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[Part] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | list[Part] | None = None


class FunctionTool(FunctionSpec):
    type: Literal["function"] | None = None

    def __post_init__(self) -> None:
        self.type = "function"  # the response repeats it


class FunctionChoice(msgspec.Struct):
    name: str
    type: Literal["function"] | None = None

    def __post_init__(self) -> None:
        self.type = "function"  # the response repeats it


class TextConfig(msgspec.Struct):
    format: ResponseFormat | None = None
    verbosity: Literal["medium"] | None = None


class ReasoningConfig(msgspec.Struct):
    effort: str | None = None


class ResponsesBody(msgspec.Struct, kw_only=True):
    model: str | None = None
    input: str | Annotated[list[Item], msgspec.Meta(min_length=1, max_length=MAX_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    top_logprobs: Annotated[int, msgspec.Meta(ge=0, le=20)] | None = None
    include: list[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]] | None = None
    stream: bool | None = None
    tools: Annotated[list[FunctionTool], msgspec.Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: Literal["none", "auto", "required"] | FunctionChoice | None = None
    parallel_tool_calls: bool | None = None
    text: TextConfig | None = None
    reasoning: ReasoningConfig | None = None
    metadata: dict[str, str] | None = None
    user: str | None = None
    priority: int | None = None
    cache_salt: str | None = None

    not_offered: ClassVar[dict[str, tuple[Any, ...]]] = {
        "background": (False,),
        "conversation": (),
        "max_tool_calls": (),
        "previous_response_id": (),
        "prompt": (),
        "store": (False,),
        "truncation": ("disabled",),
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

    def echoed(self) -> dict[str, Any]:
        """The settings that a response repeats."""
        names = ("instructions", "max_output_tokens", "temperature", "top_p", "metadata")
        return {
            **{name: getattr(self, name) for name in names},
            "tools": self.tools or [],
            "tool_choice": self.tool_choice or "auto",
            "parallel_tool_calls": self.parallel_tool_calls is not False,
        }

    def _messages(self) -> list[dict[str, Any]]:
        """An assistant's turn comes as several items, and a template wants one message."""
        messages: list[dict[str, Any]] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in [Item(content=self.input)] if isinstance(self.input, str) else self.input:
            text = text_of(item.content, "input")
            if item.type == "function_call_output":
                messages.append(
                    {"role": "tool", "tool_call_id": item.call_id or "", "content": text_of(item.output, "input")}
                )
            elif item.type in ("message", None) and item.role != "assistant":
                messages.append({"role": item.role or "user", "content": text})
            else:
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": ""})
                if item.type == "function_call":
                    call = call_for_template(item.call_id or "", item.name or "", item.arguments)
                    messages[-1].setdefault("tool_calls", []).append(call)
                else:
                    key = "reasoning_content" if item.type == "reasoning" else "content"
                    messages[-1][key] = messages[-1].get(key, "") + text
        return messages


async def responses(http: web.Request) -> web.StreamResponse:
    """Make a response. Nothing is stored."""
    body = await read_body(http, ResponsesBody)
    service = service_for(http, body.model)
    builder = ResponseBuilder(service.text.tokenizer, {"model": body.model or service.model_name, **body.echoed()})
    if body.stream:
        return await sse.respond(http, _events(service, body.to_request(), builder), builder.failed)
    async with generate(service, body.to_request()) as reply:
        (choice,) = await reply.whole()
    builder.add(choice, reply.usage)
    return json_response(builder.response)


async def _events(service: Service, request: Request, builder: ResponseBuilder) -> AsyncGenerator[bytes, None]:
    async with generate(service, request) as reply:
        async for (delta,) in reply:
            yield builder.add(delta, reply.usage)
