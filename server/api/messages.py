"""OpenAI's chat messages and tools, and their form in a chat template."""

from typing import Any, Literal

import msgspec

from ...sampling import InvalidParameterError
from ..text.tools.formats import Tool
from .bodies import has_too_many_containers

MAX_MESSAGES = 10_000
MAX_TOOLS = 256


class Part(msgspec.Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class FunctionCall(msgspec.Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(msgspec.Struct):
    function: FunctionCall
    id: str | None = None


class Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None

    def for_template(self) -> dict[str, Any]:
        calls = [
            call_for_template(call.id or "", call.function.name, call.function.arguments)
            for call in self.tool_calls or ()
        ]
        optional = {
            "name": self.name,
            "tool_calls": calls,
            "tool_call_id": self.tool_call_id,
            "reasoning_content": self.reasoning_content or self.reasoning,
        }
        present = {key: value for key, value in optional.items() if value}
        return {"role": self.role, "content": text_of(self.content, "messages"), **present}


class FunctionSpec(msgspec.Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def to_tool(self) -> Tool:
        return Tool(self.name, self.description or "", self.parameters, bool(self.strict))


class ToolSpec(msgspec.Struct):
    function: FunctionSpec
    type: Literal["function"] | None = None

    def to_tool(self) -> Tool:
        return self.function.to_tool()


def text_of(content: str | list[Part] | None, field: str) -> str:
    if not isinstance(content, list):
        return content or ""
    texts = []
    for part in content:
        text = part.refusal if part.type == "refusal" else part.text
        if text is None:
            message = f"a content part of type {part.type[:64]!r} has no text; only text is supported"
            raise InvalidParameterError(field, message)
        texts.append(text)
    return "\n".join(texts)


def call_for_template(call_id: str, name: str, arguments: str | dict[str, Any] | None) -> dict[str, Any]:
    """Templates expect the arguments as an object. A call that was cut short keeps its text."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": parsed_arguments(arguments)}}


def parsed_arguments(arguments: str | dict[str, Any] | None) -> Any:
    if isinstance(arguments, str) and has_too_many_containers(arguments.encode()):
        return arguments
    try:
        return msgspec.json.decode(arguments) if isinstance(arguments, str) and arguments else arguments or {}
    except (msgspec.DecodeError, RecursionError):
        return arguments
