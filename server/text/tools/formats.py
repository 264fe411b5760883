"""How each model family writes a tool call, and which way a template expects."""

from dataclasses import dataclass
from typing import Any

NAME = "NAME"  # stands in a head for the tool's name
_ANY_TYPE: dict[str, Any] = {}


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False

    def for_parser(self) -> "Tool":
        """The tool with only what reading a call needs: which parameters are not strings."""
        properties = (self.parameters or {}).get("properties")
        schemas = properties.items() if isinstance(properties, dict) else ()
        typed = (key for key, schema in schemas if isinstance(schema, dict) and schema.get("type") != "string")
        return Tool(self.name, parameters={"properties": dict.fromkeys(typed, _ANY_TYPE)})

    def for_template(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description}
        return {"type": "function", "function": {**function, "parameters": self.parameters or NO_PARAMETERS}}


NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """A call is `opener`, `head`, the arguments as a JSON object, `tail` and `closer`."""

    opener: str = ""  # without one, a call can only begin the message
    head: str
    tail: str = ""
    closer: str = ""
    separator: str | None = None  # between calls; None where a message holds only one
    listed: bool = False  # all calls follow one opener, as a JSON list
    other_heads: tuple[str, ...] = ()  # read, and never written
    short_ids: bool = False  # the template takes only ids of nine letters and digits

    def write(self, name: str, arguments: str) -> str:
        return f"{self.opener}{self.head.replace(NAME, name)}{arguments}{self.tail}{self.closer}"


_WITH_ARGUMENTS = '{"name": "NAME", "arguments": '
_WITH_PARAMETERS = '{"name": "NAME", "parameters": '

HERMES = CallFormat(
    opener="<tool_call>",
    head=f"\n{_WITH_ARGUMENTS}",
    tail="}\n",
    closer="</tool_call>",
    separator="\n",
    other_heads=(_WITH_PARAMETERS,),
)
LLAMA = CallFormat(
    head=_WITH_PARAMETERS, tail="}", other_heads=(_WITH_ARGUMENTS, '{"type": "function", ' + _WITH_PARAMETERS[1:])
)
MISTRAL_LIST = CallFormat(
    opener="[TOOL_CALLS]", head=_WITH_ARGUMENTS, tail="}", separator=", ", listed=True, short_ids=True
)
MISTRAL = CallFormat(opener="[TOOL_CALLS]", head="NAME[ARGS]", separator="", short_ids=True)
GLM = CallFormat(head="NAME\n")

_SIGNS = {
    "<tool_call>": HERMES,
    "[ARGS]": MISTRAL,
    "[TOOL_CALLS]": MISTRAL_LIST,
    "<|observation|>": GLM,
    "ipython": LLAMA,
}


def format_of(template_source: str) -> CallFormat | None:
    return next((call_format for sign, call_format in _SIGNS.items() if sign in template_source), None)
