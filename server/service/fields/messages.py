"""OpenAI's chat messages and tools, and their form in a chat template."""

from typing import Annotated, Any, Literal

import msgspec

from ....sampling import InvalidParameterError
from ...text.image_marks import image_mark
from ...text.tools.formats import Tool
from ..request import ImagePart
from .custom_tools import CustomCall, CustomSpec
from .types import ITEMS, ImageText, Name, Object, Text

_IMAGE_TYPES = ("image_url", "input_image", "image")


class ImageUrl(msgspec.Struct):
    url: ImageText
    detail: Name | None = None  # a hint, which nothing reads


class ImageSource(msgspec.Struct):
    """Where an image is, in Anthropic's API."""

    type: Name | None = None
    data: ImageText | None = None
    url: ImageText | None = None


class Part(msgspec.Struct):
    type: Name
    text: Text | None = None
    refusal: Text | None = None
    image_url: ImageText | ImageUrl | None = None
    source: Text | ImageSource | None = None

    @property
    def words(self) -> str | None:
        return self.refusal if self.type == "refusal" else self.text

    @property
    def url(self) -> str | None:
        """Of its image, in whichever API's form it came."""
        if self.type not in _IMAGE_TYPES:
            return None
        if isinstance(self.source, ImageSource):
            return self.source.url if self.source.data is None else f"data:;base64,{self.source.data}"
        return self.image_url.url if isinstance(self.image_url, ImageUrl) else self.image_url


Parts = Annotated[list[Part], ITEMS]


class FunctionCall(msgspec.Struct):
    name: Name
    arguments: Text | Object | None = None


class ToolCall(msgspec.Struct):
    """A call, or with no arguments the choice of a tool."""

    function: FunctionCall | None = None
    custom: CustomCall | None = None
    id: Text | None = None

    def __post_init__(self) -> None:
        if not (self.function or self.custom):
            raise ValueError("Object missing required field `function`")

    @property
    def called(self) -> FunctionCall:
        if self.function:
            return self.function
        assert self.custom
        return FunctionCall(self.custom.name, {"input": self.custom.input or ""})


class Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text | Parts | None = None
    name: Name | None = None
    tool_calls: Annotated[list[ToolCall], ITEMS] | None = None
    tool_call_id: Text | None = None
    reasoning: Text | None = None
    reasoning_content: Text | None = None

    def for_template(self, images: list[ImagePart]) -> dict[str, Any]:
        calls = [
            call_for_template(call.id or "", call.called.name, call.called.arguments) for call in self.tool_calls or ()
        ]
        optional = {
            "name": self.name,
            "tool_calls": calls,
            "tool_call_id": self.tool_call_id,
            "reasoning_content": self.reasoning_content or self.reasoning,
        }
        present = {key: value for key, value in optional.items() if value}
        text = result_text(self.content, images) if self.role == "tool" else text_of(self.content, "messages", images)
        return {"role": self.role, "content": system_text(text) if self.role == "system" else text, **present}


class FunctionSpec(msgspec.Struct):
    name: Name
    description: Text | None = None
    parameters: Object | None = None
    strict: bool | None = None

    def to_tool(self) -> Tool:
        return Tool(self.name, self.description or "", self.parameters, bool(self.strict))


class ToolSpec(msgspec.Struct):
    function: FunctionSpec | None = None
    custom: CustomSpec | None = None
    type: Literal["function", "custom"] | None = None

    def __post_init__(self) -> None:
        keep_member_of_type(self, "function", "custom")

    def to_tool(self) -> Tool:
        spec = self.function or self.custom
        assert spec
        return spec.to_tool()


def keep_member_of_type(value: Any, *members: str) -> None:
    """OpenAI wraps a value in the member that its `type` names. Require that one, and drop the others."""
    kind = value.type or members[0]
    if getattr(value, kind) is None:
        raise ValueError(f"Object missing required field `{kind}`")
    for other in set(members) - {kind}:
        setattr(value, other, None)


def text_of(content: str | list[Part] | None, field: str, images: list[ImagePart] | None = None) -> str:
    """A message's content. Each image is added to `images` and leaves its mark; without that list it is refused."""
    if not isinstance(content, list):
        return content or ""
    pieces: list[str | ImagePart] = []
    for part in content:
        if images is not None and (url := part.url) is not None:
            pieces.append(ImagePart(url))
        elif part.words is not None:
            pieces.append(part.words)
        else:
            problem = "has no text; only text and images are supported"
            if part.type in _IMAGE_TYPES:
                problem = (
                    "cannot stand here" if images is None else "needs a URL or data; stored files are not supported"
                )
            raise InvalidParameterError(field, f"a content part of type {part.type[:64]!r} {problem}")
    return _joined(pieces, [] if images is None else images)


def result_text(content: str | list[Part] | None, images: list[ImagePart]) -> str:
    """A tool's result, with a note for each part that cannot be read. An agent cannot take back one that is refused."""
    if not isinstance(content, list):
        return content or ""
    pieces: list[str | ImagePart] = []
    for part in content:
        if (url := part.url) is not None:
            pieces.append(ImagePart(url, f"[Left out: {part.type}. This model reads only text.]"))
        elif part.words is not None:
            pieces.append(part.words)
        else:
            pieces.append(f"[Left out: {part.type[:64]}. This model cannot read it.]")
    return _joined(pieces, images)


def _joined(pieces: list[str | ImagePart], images: list[ImagePart]) -> str:
    """Texts go on lines of their own. What stands around an image is for the template to say."""
    texts = []
    for index, piece in enumerate(pieces):
        if isinstance(piece, ImagePart):
            texts.append(image_mark(len(images)))
            images.append(piece)
        else:
            texts += ["\n", piece] if index and isinstance(pieces[index - 1], str) else [piece]
    return "".join(texts)


def system_text(text: str) -> str:
    """A system prompt without Claude Code's billing line, which differs each time and so would defeat the cache."""
    return text.partition("\n")[2] if text.startswith("x-anthropic-billing-header:") else text


def call_for_template(call_id: str, name: str, arguments: str | dict[str, Any] | None) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments or {}}}
