"""POST /v1/responses, without stored state."""

from typing import Annotated, Any, ClassVar, Literal

import msgspec
from aiohttp import web

from ...sampling import InvalidParameterError
from ..service import Admitted, Model, Request
from ..service.fields.chat import effort_variables, tool_use
from ..service.fields.formats import ResponseFormat
from ..service.fields.types import ITEMS, MESSAGES, TOOLS, Name, Object, Text
from ..service.request import ImagePart
from ..text.chat import Conversation
from ..text.grammars import ToolUse
from . import streaming
from .bodies import read_body, translate
from .journal import open_journal
from .replies import long_json_response
from .response_events import ResponseBuilder
from .response_items import Item, messages_of
from .response_tools import Toolbox, ToolSpec, function_name
from .state import Answer, admit, generate, keep, model_for

_LOGPROBS = "message.output_text.logprobs"


class NamedChoice(msgspec.Struct, omit_defaults=True):
    type: Name | None = None
    name: Name | None = None
    namespace: Name | None = None
    mode: Literal["auto", "required"] | None = None  # these two are for the type allowed_tools
    tools: Annotated[list[Object], TOOLS] | None = None

    def __post_init__(self) -> None:
        self.type = self.type or "function"  # the response repeats it

    def narrow(self, toolbox: Toolbox, parallel: bool | None) -> ToolUse:
        if self.type != "allowed_tools":
            is_named = self.type in ("function", "custom")
            name = function_name(self.namespace, self.name or "") if is_named else self.type
            return tool_use(toolbox.tools, None, name, parallel)
        allowed = {str(tool.get("name") or tool.get("type")) for tool in self.tools or ()}
        callees = toolbox.callees
        tools = [tool for tool in toolbox.tools if allowed & {callees[tool.name].name, callees[tool.name].namespace}]
        return tool_use(tools, self.mode, None, parallel)


class TextConfig(msgspec.Struct):
    format: ResponseFormat | None = None
    verbosity: Name | None = None  # a hint, which nothing reads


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
    include: Annotated[list[Name], ITEMS] | None = None  # all but logprobs concern hosted tools or stored state
    stream: bool | None = None
    tools: Annotated[list[ToolSpec], TOOLS] | None = None
    tool_choice: Literal["none", "auto", "required"] | NamedChoice | None = None
    max_tool_calls: int | None = None  # of hosted tools, and so never passed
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

    def to_toolbox(self) -> Toolbox:
        added = (spec for item in self._items if item.adds_tools for spec in item.tools or ())
        return Toolbox(self.tools or (), added)

    def to_request(self, toolbox: Toolbox) -> Request:
        if isinstance(self.tool_choice, NamedChoice):
            use = self.tool_choice.narrow(toolbox, self.parallel_tool_calls)
        else:
            use = tool_use(toolbox.tools, self.tool_choice, None, self.parallel_tool_calls)
        variables = effort_variables(self.reasoning.effort if self.reasoning else None)
        sampling = {name: getattr(self, name) for name in ("temperature", "top_p", "top_k", "seed")}
        sampling["max_tokens"] = self.max_output_tokens
        sampling["logprobs"] = self.top_logprobs or (0 if _LOGPROBS in (self.include or ()) else None)
        images: list[ImagePart] = []
        return Request(
            model=self.model,
            inputs=[Conversation(messages=self._messages(images), tools=use.tools, variables=variables)],
            input_field="input",
            image_parts=images,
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
            "tools": [tool.echoed() for tool in self.tools or () if tool.runs_on_client],
            "tool_choice": self.tool_choice or "auto",
            "parallel_tool_calls": self.parallel_tool_calls is not False,
        }
        return {name: msgspec.Raw(msgspec.json.encode(value)) for name, value in settings.items()}

    @property
    def _items(self) -> list[Item]:
        return [Item(content=self.input)] if isinstance(self.input, str) else self.input

    def _messages(self, images: list[ImagePart]) -> list[dict[str, Any]]:
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        if not (messages := messages + messages_of(self._items, images)):
            raise InvalidParameterError("input", "input holds no message")
        return messages


async def responses(http: web.Request) -> Answer:
    """Make a response. Nothing is stored."""
    body = await read_body(http, ResponsesBody)
    model = model_for(http, body.model)
    journal = await open_journal(http, body.stream)
    toolbox = await translate(http, body.to_toolbox)
    request = await translate(http, lambda: body.to_request(toolbox))
    echoed = await translate(http, body.echoed)
    keep(http, sum(map(len, echoed.values())))
    settings = {"model": body.model or model.name, **echoed}
    builder = ResponseBuilder(model.text.tokenizer, settings, toolbox.callees, journal.origin)
    admitting = admit(http, model, journal.applied(request))
    if body.stream:
        return await streaming.respond(http, model, admitting, builder, journal)
    return _whole(http, model, await admitting, builder)


async def _whole(http: web.Request, model: Model, admitted: Admitted, builder: ResponseBuilder) -> web.StreamResponse:
    async with generate(model, admitted) as reply:
        (choice,) = await reply.whole()
    builder.events([choice], reply.usage)
    return await long_json_response(http, builder.response)
