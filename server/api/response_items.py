"""The Responses API's input items, as a template's messages."""

from itertools import groupby
from typing import Annotated, Any, Literal

import msgspec

from ...sampling import InvalidParameterError
from ..service.fields.messages import ImageUrl, Part, Parts, call_for_template, result_text, text_of
from ..service.fields.types import ITEMS, TOOLS, ImageText, Name, Object, Text
from ..service.request import ImagePart
from .bodies import report_left_out
from .response_tools import ToolSpec, function_name, functions_of

_CALLS = ("function_call", "custom_tool_call", "local_shell_call", "shell_call", "apply_patch_call", "tool_search_call")
_RESULTS = (*(f"{call}_output" for call in _CALLS[:-1]), "tool_search_output")
_OTHERS = ("message", "reasoning", "additional_tools")


class Output(msgspec.Struct):
    """A part of a tool's result, or what one shell command gave."""

    type: Name | None = None
    text: Text | None = None
    refusal: Text | None = None
    image_url: ImageText | ImageUrl | None = None
    stdout: Text | None = None
    stderr: Text | None = None
    outcome: Object | None = None

    def to_part(self) -> Part:
        if self.outcome is None:
            return Part(self.type or "part", self.text, self.refusal, self.image_url)
        ending = f"[exit code {self.outcome['exit_code']}]" if "exit_code" in self.outcome else "[timed out]"
        return Part("text", "\n".join(filter(None, [self.stdout, self.stderr, ending])))


class Item(msgspec.Struct):
    type: Name | None = None
    id: Text | None = None
    status: Name | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Text | Parts | None = None
    summary: Parts | None = None
    call_id: Text | None = None
    name: Name | None = None
    namespace: Name | None = None
    arguments: Text | Object | None = None
    input: Text | None = None
    action: Name | Object | None = None
    operation: Object | None = None
    output: Text | Annotated[list[Output], ITEMS] | Object | None = None
    tools: Annotated[list[ToolSpec], TOOLS] | None = None

    @property
    def kind(self) -> str:
        return self.type or "message"

    @property
    def adds_tools(self) -> bool:
        return self.kind in ("additional_tools", "tool_search_output")

    @property
    def is_assistants(self) -> bool:
        return self.role == "assistant" if self.kind == "message" else self.kind not in _RESULTS

    def for_template(self, images: list[ImagePart]) -> dict[str, Any]:
        """The template's message for an item that is not the assistant's."""
        if self.kind == "message":
            return {"role": self.role or "user", "content": text_of(self.content, "input", images)}
        return {"role": "tool", "tool_call_id": self.call_id or self.id or "", "content": self._result(images)}

    def to_call(self) -> dict[str, Any]:
        """A call of any kind, as one of the function that stands for its tool."""
        arguments = self.arguments
        if self.kind == "custom_tool_call":
            arguments = {"input": self.input or ""}
        elif self.kind == "apply_patch_call":
            arguments = self.operation
        elif isinstance(self.action, dict):
            arguments = {key: value for key, value in self.action.items() if value and key != "type"}
        is_named = self.kind in ("function_call", "custom_tool_call")
        name = function_name(self.namespace, self.name or "") if is_named else self.kind.removesuffix("_call")
        return call_for_template(self.call_id or self.id or "", name, arguments)

    def _result(self, images: list[ImagePart]) -> str:
        if self.adds_tools:
            names = ", ".join(tool.name for tool, _ in functions_of(self.tools or ()))
            return f"These tools can now be called: {names}" if names else "No tool was found."
        if isinstance(self.output, dict):
            return msgspec.json.encode(self.output).decode()
        content = [part.to_part() for part in self.output] if isinstance(self.output, list) else self.output
        text = result_text(content, images)
        return f"Error: {text}" if self.status == "failed" else text


def messages_of(items: list[Item], images: list[ImagePart]) -> list[dict[str, Any]]:
    """The several items of an assistant's turn become one message."""
    messages: list[dict[str, Any]] = []
    for is_assistants, group in groupby(filter(_is_turn, items), key=lambda item: item.is_assistants):
        run = list(group)
        messages += [_assistant_turn(run)] if is_assistants else [item.for_template(images) for item in run]
    return messages


def _is_turn(item: Item) -> bool:
    """Whether an item is part of the conversation. What another server's hosted tools did is not."""
    if item.kind in (*_CALLS, *_RESULTS, *_OTHERS):
        return item.kind != "additional_tools"
    if not (item.kind.endswith(("_call", "_call_output")) or item.kind.startswith("mcp_")):
        raise InvalidParameterError("input", f"input items of type {item.kind[:64]!r} are not supported")
    report_left_out("item", item.kind)
    return False


def _assistant_turn(items: list[Item]) -> dict[str, Any]:
    def text(kind: str) -> str:
        return "".join(text_of(item.content or item.summary, "input") for item in items if item.kind == kind)

    turn: dict[str, Any] = {"role": "assistant", "content": text("message")}
    if any(item.kind == "reasoning" for item in items):
        turn["reasoning_content"] = text("reasoning")
    if calls := [item.to_call() for item in items if item.kind in _CALLS]:
        turn["tool_calls"] = calls
    return turn
