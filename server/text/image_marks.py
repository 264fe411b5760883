"""Where images stand in a conversation. A message's content stays one string, with a mark for each."""

import re
import secrets
from collections.abc import Callable
from typing import Any

from ...sampling import InvalidParameterError

_SECRET = secrets.token_hex(8)  # so that no user's text is a mark
MARK = re.compile(rf"{_SECRET}i(\d{{1,9}})i")

Template = Callable[[dict[str, Any]], str]


def image_mark(index: int) -> str:
    """What stands in a message's content for `Request.images[index]`."""
    return f"{_SECRET}i{index}i"


def showing_images(template: Template, placeholder: str) -> Template:
    """A template that is shown marks as image parts, and whose placeholders for those become the marks again.

    Where it does not write one for each, as many do not in tool results, the marks go through it as text.
    """

    def render(variables: dict[str, Any]) -> str:
        messages = variables["messages"]
        marks = [match[0] for message in messages for match in MARK.finditer(message["content"])]
        try:
            *pieces, last = template({**variables, "messages": list(map(_with_parts, messages))}).split(placeholder)
        except InvalidParameterError:
            return template(variables)
        if len(pieces) != len(marks):
            return template(variables)
        return "".join(piece + mark for piece, mark in zip(pieces, marks, strict=True)) + last

    return render


def _with_parts(message: dict[str, Any]) -> dict[str, Any]:
    pieces = MARK.split(message["content"])  # text and indices by turns
    if len(pieces) == 1:
        return message
    parts = [{"type": "image"} if i % 2 else {"type": "text", "text": text} for i, text in enumerate(pieces) if text]
    return {**message, "content": parts}
