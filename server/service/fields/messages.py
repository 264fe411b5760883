"""OpenAI's chat messages and tools, and their form in a chat template."""

from typing import Annotated, Any, Literal

import msgspec

from ....sampling import InvalidParameterError
from ...text.tools.formats import Tool
from .types import ITEMS, Name, Object, Text


class Part(msgspec.Struct):
    type: Name
    text: Text | None = None
    refusal: Text | None = None

    @property
    def words(self) -> str | None:
        return self.refusal if self.type == "refusal" else self.text


Parts = Annotated[list[Part], ITEMS]


class FunctionCall(msgspec.Struct):
    name: Name
    arguments: Text | Object | None = None


class ToolCall(msgspec.Struct):
    function: FunctionCall
    id: Text | None = None


class Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text | Parts | None = None
    name: Name | None = None
    tool_calls: Annotated[list[ToolCall], ITEMS] | None = None
    tool_call_id: Text | None = None
    reasoning: Text | None = None
    reasoning_content: Text | None = None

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
        text = result_text(self.content) if self.role == "tool" else text_of(self.content, "messages")
        return {"role": self.role, "content": system_text(text) if self.role == "system" else text, **present}


class FunctionSpec(msgspec.Struct):
    name: Name
    description: Text | None = None
    parameters: Object | None = None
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
        if (text := part.words) is None:
            message = f"a content part of type {part.type[:64]!r} has no text; only text is supported"
            raise InvalidParameterError(field, message)
        texts.append(text)
    return "\n".join(texts)


def result_text(content: str | list[Part] | None) -> str:
    """A tool's result, with a note for each part that is not text. An agent cannot take back one that is refused."""
    if not isinstance(content, list):
        return content or ""
    note = "[Left out: {}. This model reads only text.]"
    return "\n".join(note.format(part.type[:64]) if part.words is None else part.words for part in content)


def system_text(text: str) -> str:
    """A system prompt without Claude Code's billing line, which differs each time and so would defeat the cache."""
    return text.partition("\n")[2] if text.startswith("x-anthropic-billing-header:") else text


def call_for_template(call_id: str, name: str, arguments: str | dict[str, Any] | None) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments or {}}}
