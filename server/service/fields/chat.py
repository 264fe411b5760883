"""The fields of a request to continue a conversation."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Protocol

import msgspec

from ....sampling import InvalidParameterError
from ...text.chat import Conversation
from ...text.grammars import ToolUse
from ...text.tools.formats import Tool
from ..request import ImagePart, Request
from .generation import GenerationBody
from .messages import FunctionCall, Message, ToolCall, ToolSpec, keep_member_of_type
from .types import MESSAGES, TOOLS, Name, Object


class AllowedTools(msgspec.Struct):
    tools: Annotated[list[ToolCall], TOOLS]
    mode: Literal["auto", "required"] | None = None


class NamedChoice(msgspec.Struct):
    function: FunctionCall | None = None
    custom: FunctionCall | None = None
    allowed_tools: AllowedTools | None = None
    type: Literal["function", "custom", "allowed_tools"] | None = None

    def __post_init__(self) -> None:
        keep_member_of_type(self, "function", "custom", "allowed_tools")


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
    # Hints that change no promise. Nothing reads them.
    prediction: Object | None = None
    store: bool | None = None
    verbosity: Name | None = None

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
        "web_search_options": (),
    }

    @property
    def field_names(self) -> dict[str, str]:
        return {} if self.max_completion_tokens is None else {"max_tokens": "max_completion_tokens"}

    @property
    def named_tool(self) -> str | None:
        choice = self.tool_choice
        named = (choice.function or choice.custom) if isinstance(choice, NamedChoice) else None
        return named.name if named else None

    def _tool_use(self) -> ToolUse:
        tools = [tool.to_tool() for tool in self.tools or ()]
        if isinstance(self.tool_choice, NamedChoice) and (allowed := self.tool_choice.allowed_tools):
            names = {tool.called.name for tool in allowed.tools}
            return tool_use(
                [tool for tool in tools if tool.name in names], allowed.mode, None, self.parallel_tool_calls
            )
        return tool_use(tools, self.tool_choice, self.named_tool, self.parallel_tool_calls)

    def to_request(self) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise InvalidParameterError("top_logprobs", "top_logprobs needs logprobs to be true")
        use = self._tool_use()
        sampling = {
            "max_tokens": self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            "logprobs": (self.top_logprobs or 0) if self.logprobs else None,
        }
        images: list[ImagePart] = []
        turns = [message.for_template(images) for message in self.messages]
        source = conversation(self, turns, use.tools, effort_variables(self.reasoning_effort))
        return self.request([source], "messages", sampling, tool_use=use, image_parts=images)


class TemplateFields(Protocol):
    add_generation_prompt: bool | None
    continue_final_message: bool | None
    chat_template_kwargs: dict[str, Any] | None


def conversation(
    body: TemplateFields, turns: list[dict[str, Any]], tools: Sequence[Tool], variables: dict[str, Any] | None = None
) -> Conversation:
    if body.continue_final_message and body.add_generation_prompt:
        raise InvalidParameterError("continue_final_message", "continue_final_message excludes add_generation_prompt")
    return Conversation(
        messages=turns,
        tools=tools,
        add_generation_prompt=body.add_generation_prompt is not False and not body.continue_final_message,
        continue_final_message=bool(body.continue_final_message),
        variables={**(variables or {}), **(body.chat_template_kwargs or {})},
    )


def tool_use(tools: Sequence[Tool], choice: object, named: str | None, parallel: bool | None) -> ToolUse:
    return ToolUse(
        tools=[] if choice == "none" else tools,
        required=choice == "required" or named is not None,
        only=named,
        parallel=parallel is not False,
    )


def effort_variables(effort: str | None) -> dict[str, Any]:
    """The template variables that switch reasoning on or off for this effort."""
    return {} if effort is None else {"reasoning_effort": effort, "enable_thinking": effort != "none"}
