"""Reads calls that cannot be streamed: JSON in an unusual order, and Qwen3-Coder's XML."""

import json
import re
from collections.abc import Sequence
from typing import Any

from .formats import Tool

_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
_MISTRAL_WITH_ID = re.compile(r"\s*([\w.-]+)\[CALL_ID\]\w+\[ARGS\](.*)", re.DOTALL)


def read_whole_calls(text: str, tools: Sequence[Tool]) -> list[tuple[str, str]]:
    """The name and JSON arguments of each call in a text. Empty if the text is anything but calls."""
    if match := _FUNCTION.fullmatch(text):
        calls: Any = {"name": match[1], "arguments": _xml_arguments(match[1], match[2], tools)}
    elif match := _MISTRAL_WITH_ID.fullmatch(text):
        calls = {"name": match[1], "arguments": match[2]}
    else:
        calls = _loaded(text)
    found = []
    for call in calls if isinstance(calls, list) else [calls]:
        if not (isinstance(call, dict) and isinstance(call.get("name"), str)):
            return []
        arguments = call.get("arguments", call.get("parameters")) or {}
        if not isinstance(arguments := _loaded(arguments) if isinstance(arguments, str) else arguments, dict):
            return []
        found.append((_encodable(call["name"]), _encodable(json.dumps(arguments, ensure_ascii=False))))
    return found


def _xml_arguments(name: str, body: str, tools: Sequence[Tool]) -> dict[str, Any]:
    """The arguments of a call in XML. Values are bare text there, so the schema says which are strings."""
    schemas = next(((tool.parameters or {}).get("properties") for tool in tools if tool.name == name), None)
    arguments = {}
    for parameter in body.split("<parameter=")[1:]:
        key, _, rest = parameter.partition(">")
        text = rest.partition("</parameter>")[0].removeprefix("\n").removesuffix("\n")
        schema = schemas.get(key) if isinstance(schemas, dict) else None
        is_string = not isinstance(schema, dict) or schema.get("type") == "string"
        arguments[key] = text if is_string else _loaded({"True": "true", "False": "false"}.get(text, text))
    return arguments


def _encodable(text: str) -> str:
    """A text without lone surrogates, which JSON can spell and UTF-8 cannot."""
    return re.sub(r"[\ud800-\udfff]", "\ufffd", text)


def _loaded(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
