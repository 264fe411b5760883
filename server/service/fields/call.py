"""A program's arguments as a request. They go through JSON, and so meet exactly the checks that a body does."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ....sampling import InvalidParameterError
from ...text.json_reader import JsonError
from ..request import Request
from .chat import ChatBody
from .completion import CompletionBody
from .validation import reader_for, unknown_fields, validated

# A text, token ids, a list of either, or chat messages.
PromptOrMessages = str | Sequence[int] | Sequence[str] | Sequence[Sequence[int]] | Sequence[dict[str, Any]]

_ONLY_FOR_HTTP = ("messages", "stream", "stream_options")


class Call:
    """The arguments of `Model.generate` or `Model.stream`, encoded at once, so the caller is free to change them."""

    def __init__(self, prompt: PromptOrMessages, fields: Mapping[str, Any]) -> None:
        is_chat = isinstance(prompt, list | tuple) and len(prompt) > 0 and isinstance(prompt[0], dict)
        self._kind: type[ChatBody | CompletionBody] = ChatBody if is_chat else CompletionBody
        # HTTP ignores an unknown field, since routers add their own. In a program it is a mistake.
        unknown = [*unknown_fields(dict(fields), self._kind), *(name for name in _ONLY_FOR_HTTP if name in fields)]
        if unknown:
            what = "messages" if is_chat else "a prompt"
            raise InvalidParameterError(unknown[0], f"{unknown[0]} is not a field that goes with {what}")
        body = {"messages" if is_chat else "prompt": prompt, **fields}
        self._json = b"{%b}" % b",".join(_member(name, value) for name, value in body.items())
        self.size = len(self._json)

    def to_request(self) -> Request:
        try:
            body = reader_for(self._kind, self.size).read(self._json)
        except JsonError as error:
            raise InvalidParameterError(None, f"the request {error}") from None
        return replace(validated(body, self._kind).to_request(), size=self.size)


def _member(name: str, value: Any) -> bytes:
    """One field as JSON. msgspec's encoder would turn NaN into null, which counts as leaving the field out."""
    try:
        return f'"{name}":{json.dumps(value, allow_nan=False, ensure_ascii=False)}'.encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidParameterError(name, f"{name} cannot be written as JSON: {error}") from None
