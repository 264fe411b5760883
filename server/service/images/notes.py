"""For a model without vision, a note stands where a tool's result has an image."""

from dataclasses import replace
from typing import Any

from ...text.chat import Conversation
from ...text.image_marks import MARK
from ..request import Request


def with_notes(request: Request) -> Request:
    def noted(message: dict[str, Any]) -> dict[str, Any]:
        pieces = MARK.split(message["content"])  # text and indices by turns
        pieces[1::2] = [request.image_parts[int(index)].note for index in pieces[1::2]]
        return {**message, "content": "\n".join(filter(None, pieces))}

    (conversation,) = request.inputs
    assert isinstance(conversation, Conversation)
    inputs = [replace(conversation, messages=list(map(noted, conversation.messages)))]
    return replace(request, inputs=inputs, image_parts=())
