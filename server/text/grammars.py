"""Writes what a request demands of its reply, a format or a tool call, as one grammar."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from ...sampling import InvalidParameterError
from .enforceable import enforceable
from .gbnf import GbnfError, gbnf_as_lark, is_gbnf
from .lark import Lark, regex, styled
from .reasoning import Reasoning
from .reply_parser import ReplyFormat
from .reply_rules import ReplyRules
from .tools.formats import NO_PARAMETERS, Tool
from .tools.schemas import SchemaError, Signature, Steps
from .tools.syntax import JSON

MAX_GRAMMAR_CHARACTERS = 256 * 1024
MAX_PATTERN_CHARACTERS = 4096
MAX_PROPERTIES = 5000
MAX_REFERENCES = 400

ANY_OBJECT = {"type": "object"}

_ESCAPES = {ord(character): f"\\{character}" for character in "\\.+*?()|[]{}^$#&~-"}


@dataclass(frozen=True)
class OutputFormat:
    kind: Literal["json", "regex", "lark"]
    value: Any  # a schema, a pattern, or a grammar in Lark or GBNF
    field: str  # where the request gave it
    is_choice: bool = False  # a pattern of literals, which is quick to compile however long
    is_strict: bool = True  # what cannot be enforced of a schema is refused, and not left out

    @staticmethod
    def choice(options: Sequence[str], field: str) -> "OutputFormat":
        if not options:
            raise InvalidParameterError(field, f"{field} needs at least one choice")
        _check_size(sum(map(len, options)), field)
        escaped = (option.translate(_ESCAPES) for option in options)
        return OutputFormat("regex", f"({'|'.join(escaped)})", field, is_choice=True)


@dataclass(frozen=True, kw_only=True)
class ToolUse:
    tools: Sequence[Tool] = ()
    required: bool = False
    only: str | None = None  # the one tool that must be called
    parallel: bool = True

    def __post_init__(self) -> None:
        names = [tool.name for tool in self.tools]
        if len(set(names)) != len(names) or not all(re.fullmatch(r"[\w.:-]{1,128}", name) for name in names):
            raise InvalidParameterError("tools", "tool names must differ, and be 1 to 128 letters, digits or _ . : -")
        if self.required and not names:
            raise InvalidParameterError("tool_choice", "tool_choice needs tools")
        if self.only is not None and self.only not in names:
            raise InvalidParameterError("tool_choice", f"tool_choice names {self.only[:128]!r}, which is not in tools")

    @property
    def is_enforced(self) -> bool:
        return self.required or any(tool.strict for tool in self.tools)

    @cached_property
    def signatures(self) -> dict[str, Signature]:
        """What reading each tool's calls needs. Ask for it first off the event loop."""
        steps = Steps()
        return {tool.name: Signature.of(tool, steps, is_enforced=self.required or tool.strict) for tool in self.tools}


class GrammarSource(NamedTuple):
    kind: Literal["json", "regex", "lark"]
    text: str
    without_token_ids: str  # for the trial: as costly to compile, and needs no vocabulary
    field: str  # where the request gave it
    is_fixed: bool  # no part of it is the client's
    schemas: Mapping[str, str] = {}  # as JSON, by tool or else under "", to find where a refusal comes from


class GrammarWriter:
    """Writes grammars for one vocabulary. `special_id` gives the id of a marker that llguidance counts as special."""

    def __init__(self, special_id: Callable[[str], int | None]) -> None:
        self._special_id = special_id

    def write(
        self, output: OutputFormat | None, use: ToolUse, form: ReplyFormat, reasoning: Reasoning
    ) -> GrammarSource:
        """Check the sizes of a request's schemas and patterns, and write its grammar in the simplest form."""
        field = output.field if output and not use.is_enforced else "tools"
        steps = Steps()
        output = output and _checked(output, steps)
        tools = [tool for tool in use.tools if use.only in (None, tool.name)]
        _check_schemas([_arguments_schema(tool, use) for tool in tools], "tools")
        schemas = {tool.name: _rewritten(_arguments_schema(tool, use), tool.strict, "tools", steps) for tool in tools}
        _check_schemas(list(schemas.values()), "tools")  # rewriting can add to them
        is_fixed = not use.tools and output is not None and output.value == ANY_OBJECT
        named = {**schemas, "": output.value} if output and output.kind == "json" else schemas
        as_text = {name: styled(schema) for name, schema in named.items()}
        if output and not use.tools and reasoning is Reasoning.NONE:
            text = as_text.get("", output.value)
            return GrammarSource(output.kind, text, text, field, is_fixed, as_text)

        def written(lark: Lark, *others: str) -> str:
            rules = ReplyRules(lark, form, reasoning)
            strict = {tool.name for tool in tools if tool.strict}
            calls = rules.calls(use.signatures, schemas, strict, is_parallel=use.parallel and use.only is None)
            writers: dict[str, Callable[[Any], str]] = {"json": lark.json, "regex": regex, "lark": lark.nested}
            formatted = writers[output.kind](output.value) if output else None
            return lark.text(" | ".join([rules.reply(calls, formatted, schemas, is_required=use.required), *others]))

        # The trial compiles the schemas as JSON too, so that llguidance refuses the same ones in every format.
        trial = Lark(lambda marker: None)
        as_json = [] if form.calls.call.arguments is JSON else [trial.json(schema) for schema in schemas.values()]
        text = written(Lark(self._special_id))
        return GrammarSource("lark", text, written(trial, *as_json), field, is_fixed, as_text)


def _checked(output: OutputFormat, steps: Steps) -> OutputFormat:
    """A format within its limits, and in the form that llguidance takes."""
    if output.kind == "json":
        _check_schemas([output.value], output.field)
        schema = _rewritten(output.value, output.is_strict, output.field, steps)
        _check_schemas([schema], output.field)  # rewriting can add to it
        return replace(output, value=schema)
    if output.kind == "lark" and is_gbnf(output.value):
        try:
            return replace(output, value=gbnf_as_lark(output.value))
        except GbnfError as error:
            raise InvalidParameterError(output.field, f"the grammar in {output.field} {error}") from None
    if output.kind == "regex" and not output.is_choice:
        _check_pattern(output.value, output.field)
    return output


def _rewritten(schema: dict[str, Any], is_strict: bool, field: str, steps: Steps) -> dict[str, Any]:
    try:
        return enforceable(schema, steps, is_strict=is_strict)
    except SchemaError as error:
        raise InvalidParameterError(field, f"a schema in {field} {error}") from None


def _arguments_schema(tool: Tool, use: ToolUse) -> dict[str, Any]:
    return {**(tool.parameters or NO_PARAMETERS if use.required or tool.strict else {}), "type": "object"}


def _check_schemas(schemas: Sequence[dict[str, Any]], field: str) -> None:
    """Refuse schemas past the limits that counting shows. A trial of the grammar finds whatever else is too costly."""
    properties = values = 0
    for schema in schemas:
        references = 0
        unvisited: list[Any] = [schema]
        while unvisited:
            node = unvisited.pop()
            values += len(node) if isinstance(node, list | dict) else 0
            _check_size(values, field)  # each takes a character at least, and writing them all out holds the GIL
            if isinstance(node, list):
                unvisited += node
            elif isinstance(node, dict):
                unvisited += node.values()
                references += "$ref" in node
                properties += len(named) if isinstance(named := node.get("properties"), dict) else 0
                matched = node.get("patternProperties")
                for pattern in (node.get("pattern"), *(matched if isinstance(matched, dict) else ())):
                    _check_pattern(pattern, field)
        if references > MAX_REFERENCES:
            raise InvalidParameterError(field, f"a schema in {field} exceeds the limit of {MAX_REFERENCES} $refs")
    if properties > MAX_PROPERTIES:
        raise InvalidParameterError(field, f"{field} exceeds the limit of {MAX_PROPERTIES} properties")
    _check_size(sum(len(json.dumps(schema, ensure_ascii=False, separators=(",", ":"))) for schema in schemas), field)


def _check_size(characters: int, field: str) -> None:
    if characters > MAX_GRAMMAR_CHARACTERS:
        raise InvalidParameterError(field, f"{field} exceeds the limit of {MAX_GRAMMAR_CHARACTERS} characters")


def _check_pattern(pattern: object, field: str) -> None:
    if isinstance(pattern, str) and len(pattern) > MAX_PATTERN_CHARACTERS:
        raise InvalidParameterError(
            field, f"a pattern in {field} exceeds the limit of {MAX_PATTERN_CHARACTERS} characters"
        )
