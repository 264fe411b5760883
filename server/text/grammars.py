"""Writes what a request demands of its reply, a format or a tool call, as one grammar."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

from ...sampling import InvalidParameterError
from .lark import Lark, regex, styled
from .reasoning import Reasoning
from .reply_parser import ReplyFormat
from .reply_rules import ReplyRules
from .tools.formats import NO_PARAMETERS, Tool
from .tools.schemas import Signature, Steps
from .tools.syntax import JSON

MAX_GRAMMAR_CHARACTERS = 256 * 1024
MAX_PATTERN_CHARACTERS = 4096
MAX_PROPERTIES = 5000
MAX_REFERENCES = 400

ANY_OBJECT = {"type": "object"}

_ESCAPES = {ord(character): f"\\{character}" for character in "\\.+*?()|[]{}^$#&~-"}


@dataclass(frozen=True)
class OutputFormat:
    kind: Literal["json", "regex"]
    value: Any  # a schema, or a pattern
    field: str  # where the request gave it
    is_choice: bool = False  # a pattern of literals, which is quick to compile however long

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


class GrammarWriter:
    """Writes grammars for one vocabulary. `special_id` gives the id of a marker that llguidance counts as special."""

    def __init__(self, special_id: Callable[[str], int | None]) -> None:
        self._special_id = special_id

    def write(
        self, output: OutputFormat | None, use: ToolUse, form: ReplyFormat, reasoning: Reasoning
    ) -> GrammarSource:
        """Check the sizes of a request's schemas and patterns, and write its grammar in the simplest form."""
        field = output.field if output and not use.is_enforced else "tools"
        if output and output.kind == "json":
            _check_schemas([output.value], output.field)
        elif output and not output.is_choice:
            _check_pattern(output.value, output.field)
        schemas = {tool.name: _arguments_schema(tool, use) for tool in use.tools if use.only in (None, tool.name)}
        _check_schemas(list(schemas.values()), "tools")
        is_fixed = not use.tools and output is not None and output.value == ANY_OBJECT
        if output and not use.tools and reasoning is Reasoning.NONE:
            text = styled(output.value) if output.kind == "json" else output.value
            return GrammarSource(output.kind, text, text, field, is_fixed)

        def written(lark: Lark, *others: str) -> str:
            rules = ReplyRules(lark, form, reasoning)
            calls = rules.calls(use.signatures, schemas, is_parallel=use.parallel and use.only is None)
            formatted = None
            if output:
                formatted = lark.json(output.value) if output.kind == "json" else regex(output.value)
            return lark.text(" | ".join([rules.reply(calls, formatted, schemas, is_required=use.required), *others]))

        # The trial compiles the schemas as JSON too, so that llguidance refuses the same ones in every format.
        trial = Lark(lambda marker: None)
        as_json = [] if form.calls.call.arguments is JSON else [trial.json(schema) for schema in schemas.values()]
        return GrammarSource("lark", written(Lark(self._special_id)), written(trial, *as_json), field, is_fixed)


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
