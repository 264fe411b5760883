"""The Responses API's tools. The model sees each that a client runs as a function, and calls go back in kind."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, NamedTuple

import msgspec

from ...sampling import InvalidParameterError
from ..service.fields.custom_tools import InputGrammar, custom_tool, input_of
from ..service.fields.types import MAX_TOOLS, TOOLS, Name, Object, Text
from ..text.tools.formats import Tool
from .bodies import report_left_out
from .client_tools import ApplyPatch, LocalShell, Shell, as_function

_ARGUMENTS: dict[str, type[msgspec.Struct]] = {"local_shell": LocalShell, "shell": Shell, "apply_patch": ApplyPatch}
_MAX_NAME = 128


class InputFormat(InputGrammar, kw_only=True):
    type: Name


class Member(msgspec.Struct):
    """A tool that may stand in a namespace."""

    type: Name | None = None
    name: Name | None = None
    description: Text | None = None
    parameters: Object | None = None
    strict: bool | None = None
    format: InputFormat | None = None
    execution: Name | None = None
    environment: Name | Object | None = None  # computer use names its system

    def __post_init__(self) -> None:
        self.type = self.type or "function"

    @property
    def runs_on_client(self) -> bool:
        if self.type == "tool_search":
            return self.execution == "client"
        if self.type == "shell":
            place = self.environment.get("type") if isinstance(self.environment, dict) else self.environment
            return place in (None, "local")
        return self.type in ("function", "custom", "namespace", *_ARGUMENTS)

    def echoed(self) -> dict[str, Any]:
        fields = msgspec.structs.asdict(self)
        nullable = ("description", "parameters", "strict") if self.type == "function" else ()
        return {name: value for name, value in fields.items() if value is not None or name in nullable}

    def to_tool(self, namespace: str | None, preface: str) -> Tool:
        if self.type in _ARGUMENTS:
            return as_function(self.type, _ARGUMENTS[self.type])
        own_name = self.type if self.type == "tool_search" else self.name
        if not own_name:
            raise InvalidParameterError("tools", f"a tool of type {self.type} needs a name")
        name = function_name(namespace, own_name)
        description = "\n\n".join(filter(None, [preface, self.description]))
        if self.type == "custom":
            return custom_tool(name, description, self.format)
        return Tool(name, description, self.parameters, bool(self.strict))


class ToolSpec(Member):
    tools: Annotated[list[Member], TOOLS] | None = None

    def echoed(self) -> dict[str, Any]:
        return super().echoed() | ({"tools": [tool.echoed() for tool in self.tools]} if self.tools else {})


class Callee(NamedTuple):
    """What the client declared, behind a function that the model sees."""

    kind: str
    name: str
    namespace: str | None = None

    def item(self, kind: str, **fields: Any) -> dict[str, Any]:
        return {"type": kind, "name": self.name, **({"namespace": self.namespace} if self.namespace else {}), **fields}

    def whole_call(self, text: str) -> dict[str, Any]:
        """The item for a call of a kind other than function. One that has no form of that kind is left incomplete."""
        if self.kind == "custom":
            if (given := input_of(text)) is not None:
                return self.item("custom_tool_call", input=given)
            return self.item("custom_tool_call", input=text, status="incomplete")
        arguments = whole_object(text)
        if arguments is not None and self.kind == "tool_search":
            return {"type": "tool_search_call", "execution": "client", "arguments": arguments}
        if arguments is None or (fields := _held_to(_ARGUMENTS[self.kind], arguments)) is None:
            return self.item("function_call", arguments=text, status="incomplete")
        if self.kind == "apply_patch":
            if fields["type"] == "delete_file":
                del fields["diff"]
            return {"type": "apply_patch_call", "operation": fields}
        action = {"type": "exec", **fields} if self.kind == "local_shell" else fields
        return {"type": f"{self.kind}_call", "action": action}


class Toolbox:
    """A request's tools, and those that its input adds later, which replace any of the same name."""

    def __init__(self, declared: Iterable[ToolSpec], added: Iterable[ToolSpec]) -> None:
        first = list(functions_of(declared))
        later = {tool.name: (tool, callee) for tool, callee in functions_of(added)}
        functions = [*(pair for pair in first if pair[0].name not in later), *later.values()]
        if len(functions) > MAX_TOOLS:
            raise InvalidParameterError("tools", f"tools exceeds the limit of {MAX_TOOLS}, with namespaces' members")
        self.tools = [tool for tool, _ in functions]
        self.callees = {tool.name: callee for tool, callee in functions}


def functions_of(specs: Iterable[ToolSpec]) -> Iterator[tuple[Tool, Callee]]:
    for spec in specs:
        namespace = spec.name if spec.type == "namespace" else None
        preface = (spec.description or "") if namespace else ""  # said once, with its first member
        for member in (spec.tools or ()) if spec.type == "namespace" else (spec,):
            if member.runs_on_client and member.type != "namespace":
                tool = member.to_tool(namespace, preface)
                yield tool, Callee(member.type or "", member.name or tool.name, namespace)
                preface = ""
            elif member.type == "namespace" or (member.parameters is not None and member.type != "tool_search"):
                raise InvalidParameterError("tools", f"tools cannot hold this tool of type {str(member.type)[:64]!r}")
            else:
                report_left_out("tool", member.type or "")


def function_name(namespace: str | None, name: str) -> str:
    """A tool's name for the model. It has no dot, which several formats of calls read as markup."""
    if not namespace or namespace == "functions":
        return name
    joined = f"{namespace.rstrip('_')}__{name}"
    if len(joined) <= _MAX_NAME:
        return joined
    return joined[: _MAX_NAME - 8] + hashlib.sha256(joined.encode()).hexdigest()[:8]


def whole_object(text: str) -> dict[str, Any] | None:
    """A call's arguments, unless the call broke off."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _held_to(kind: type[msgspec.Struct], arguments: dict[str, Any]) -> dict[str, Any] | None:
    given = {name: value for name, value in arguments.items() if value is not None}
    try:
        fields: dict[str, Any] = msgspec.to_builtins(msgspec.convert(given, kind))
    except msgspec.ValidationError:
        return None
    return fields
