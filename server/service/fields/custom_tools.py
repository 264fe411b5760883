"""OpenAI's custom tools, which take free text. The model sees each as a function of one string."""

import json

import msgspec

from ...text.tools.formats import Tool
from .types import Name, Text


class InputGrammar(msgspec.Struct, omit_defaults=True):
    syntax: Name | None = None
    definition: Text | None = None


class InputFormat(msgspec.Struct):
    grammar: InputGrammar | None = None


class CustomSpec(msgspec.Struct):
    """A tool, as chat declares it."""

    name: Name
    description: Text | None = None
    format: InputFormat | None = None

    def to_tool(self) -> Tool:
        return custom_tool(self.name, self.description or "", self.format.grammar if self.format else None)


class CustomCall(msgspec.Struct):
    name: Name
    input: Text | None = None


def custom_tool(name: str, description: str, grammar: InputGrammar | None) -> Tool:
    """A regex is enforced, as the string's pattern. A Lark grammar cannot reach inside a string, and is only shown."""
    description += "\n\nPass the whole input as the string `input`."
    pattern = {}
    if grammar and grammar.definition:
        description += f" It must match this {grammar.syntax} grammar:\n{grammar.definition}"
        if grammar.syntax == "regex":
            pattern = {"pattern": f"^({grammar.definition})$"}
    schema = {"type": "object", "properties": {"input": {"type": "string", **pattern}}, "required": ["input"]}
    return Tool(name, description.lstrip(), {**schema, "additionalProperties": False}, strict=bool(pattern))


def input_of(arguments: str) -> str | None:
    """The text of a call, unless the call broke off or has none."""
    try:
        value = json.loads(arguments)
    except (ValueError, RecursionError):
        return None
    text = value.get("input") if isinstance(value, dict) else None
    return text if isinstance(text, str) else None
