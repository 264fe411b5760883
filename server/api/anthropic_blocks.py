"""The turns and tools of Anthropic's API, as a template's."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec

from ...sampling import InvalidParameterError
from ..service.fields.messages import ImageSource, Part, Parts, call_for_template, result_text, text_of
from ..service.fields.types import ITEMS, Name, Object, Text
from ..service.request import ImagePart
from ..text.tools.formats import Tool
from .bodies import report_left_out
from .client_tools import Bash, Memory, TextEditor, as_function

_ARGUMENTS: dict[str, type[msgspec.Struct]] = {"bash": Bash, "text_editor": TextEditor, "memory": Memory}
_NOT_TEXT = ("thinking", "redacted_thinking", "tool_use", "tool_result")


class Source(ImageSource):
    content: Text | Parts | None = None


class _Content(msgspec.Struct):
    """What a block may hold, in a turn or in a tool's result."""

    type: Name
    text: Text | None = None
    refusal: Text | None = None
    title: Text | None = None
    context: Text | None = None
    source: Text | Source | None = None
    tool_name: Name | None = None

    def as_parts(self, inner: str | list[Part] | None) -> list[Part]:
        """The block as parts. One that has no text stands for what the model cannot read."""
        if self.type == "tool_reference":
            return [Part("text", f"[The tool {self.tool_name} can now be called.]")]
        if self.type == "image":
            return [Part("image", source=self.source)]
        if self.type not in ("document", "search_result", "compaction"):
            return [Part(self.type, "" if self.type == "text" and self.text is None else self.text, self.refusal)]
        heading = [self.title, self.context, self.source if isinstance(self.source, str) else None]
        if isinstance(self.source, Source):
            inner = self.source.data if self.source.type == "text" else self.source.content
        body = inner if isinstance(inner, list) else [Part(self.type, inner)]
        return [*(Part("text", line) for line in heading if line), *body]


class ResultBlock(_Content):
    content: Text | Parts | None = None


class Block(_Content):
    thinking: Text | None = None
    id: Text | None = None
    name: Name | None = None
    input: Object | None = None
    tool_use_id: Text | None = None
    content: Text | Annotated[list[ResultBlock], ITEMS] | Object | None = None
    is_error: bool | None = None

    @property
    def is_hosted(self) -> bool:
        """Whether it tells what one of another server's own tools did."""
        return self.type.endswith(("_tool_use", "_tool_result"))

    @property
    def inner(self) -> str | list[Part] | None:
        if isinstance(self.content, dict):
            raise InvalidParameterError("messages", "a block's content must be a string or a list of blocks")
        if isinstance(self.content, list):
            return [part for block in self.content for part in block.as_parts(block.content)]
        return self.content


class Turn(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: Text | Annotated[list[Block], ITEMS]

    def for_template(self, images: list[ImagePart]) -> Iterator[dict[str, Any]]:
        given = [Block("text", self.content)] if isinstance(self.content, str) else self.content
        for kind in {block.type for block in given if block.is_hosted}:
            report_left_out("block", kind)
        blocks = [block for block in given if not block.is_hosted]
        results = [block for block in blocks if block.type == "tool_result"]
        for block in results:
            result = ("Error: " if block.is_error else "") + result_text(block.inner, images)
            yield {"role": "tool", "tool_call_id": block.tool_use_id or "", "content": result}
        if results and len(results) == len(blocks):
            return
        optional = {
            "tool_calls": [
                call_for_template(block.id or "", block.name or "", block.input)
                for block in blocks
                if block.type == "tool_use"
            ],
            "reasoning_content": "".join(block.thinking or "" for block in blocks),
        }
        parts = [part for block in blocks if block.type not in _NOT_TEXT for part in block.as_parts(block.inner)]
        # Agents put a file that a tool has read beside its result.
        text = result_text(parts, images) if results else text_of(parts, "messages", images)
        yield {"role": self.role, "content": text, **{key: value for key, value in optional.items() if value}}


class ToolSpec(msgspec.Struct):
    type: Name | None = None
    name: Name | None = None
    input_schema: Object | None = None
    description: Text | None = None
    strict: bool | None = None

    def to_tool(self) -> Tool | None:
        """The function that the model sees, or None for a tool that only Anthropic's servers or models can use."""
        if self.name and self.input_schema is not None:
            return Tool(self.name, self.description or "", self.input_schema, bool(self.strict))
        if self.type is None or self.type == "custom":
            raise InvalidParameterError("tools", "each of tools needs a name and an input_schema")
        family = self.type.rpartition("_")[0]  # a type ends in its date
        if family in _ARGUMENTS:
            return replace(as_function(self.name or family, _ARGUMENTS[family]), strict=bool(self.strict))
        report_left_out("tool", self.type)
        return None
