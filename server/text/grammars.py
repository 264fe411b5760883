"""Writes what a request demands of its reply, a format or a tool call, as one grammar."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from ...sampling import InvalidParameterError
from .reasoning import END_THINK, THINK, Reasoning
from .tools.formats import NAME, NO_PARAMETERS, CallFormat, Tool

MAX_GRAMMAR_CHARACTERS = 256 * 1024
MAX_PATTERN_CHARACTERS = 4096
MAX_PROPERTIES = 5000
MAX_REFERENCES = 400

ANY_OBJECT = {"type": "object"}

_ESCAPES = {ord(character): f"\\{character}" for character in "\\.+*?()|[]{}^$#&~-"}
# With free whitespace, a model that is unsure can pad until it runs out of tokens.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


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


class GrammarSource(NamedTuple):
    kind: Literal["json", "regex", "lark"]
    text: str
    without_token_ids: str  # as costly to compile, and needs no vocabulary
    field: str  # where the request gave it
    is_fixed: bool  # no part of it is the client's


class GrammarWriter:
    """Writes grammars for one vocabulary. `special_id` gives the id of a marker that llguidance counts as special."""

    def __init__(self, special_id: Callable[[str], int | None]) -> None:
        self._special_id = special_id

    def write(
        self, output: OutputFormat | None, use: ToolUse, call_format: CallFormat, reasoning: Reasoning
    ) -> GrammarSource:
        """Check the sizes of a request's schemas and patterns, and write its grammar in the simplest form."""
        field = output.field if output and not use.is_enforced else "tools"
        if output and output.kind == "json":
            _check_schemas([output.value], output.field)
        elif output and not output.is_choice:
            _check_pattern(output.value, output.field)
        _check_schemas([_arguments_schema(tool, use) for tool in use.tools if use.only in (None, tool.name)], "tools")
        is_fixed = not use.tools and output is not None and output.value == ANY_OBJECT
        if output and not use.tools and reasoning is Reasoning.NONE:
            text = _schema(output.value) if output.kind == "json" else output.value
            return GrammarSource(output.kind, text, text, field, is_fixed)
        with_ids = self._lark(output, use, call_format, reasoning)
        without = GrammarWriter(lambda marker: None)._lark(output, use, call_format, reasoning)
        return GrammarSource("lark", with_ids, without, field, is_fixed)

    def _lark(self, output: OutputFormat | None, use: ToolUse, call_format: CallFormat, reasoning: Reasoning) -> str:
        """A Lark grammar for optional reasoning, followed by one of the answers that the request allows."""
        rules = [r"ANY: /(.|\n)*/"]
        answers = []
        if use.tools:
            rules += self._call_rules(use, call_format)
            answers.append(f"{self._literal(call_format.opener)} calls")
        if output and not use.required:
            rules.append(
                f"formatted: {f'%json {_schema(output.value)}' if output.kind == 'json' else _regex(output.value)}"
            )
            answers.append("formatted")
        elif not use.required and call_format.opener:  # free text, which turns into calls at the opener
            rules.append(self._up_to("lead", call_format.opener))
            answers = ["ANY", "lead calls"]
        elif not use.required:  # with no opener, free text is whatever does not begin as a call does
            heads = (
                head.replace(NAME, tool.name)
                for tool in use.tools
                for head in (call_format.head, *call_format.other_heads)
            )
            starts = " | ".join(json.dumps(head.rstrip(" ")) for head in heads)
            rules.append(rf"PROSE: ANY & ~(/\s*/ ({starts}) ANY)")
            answers.append("PROSE")
        rules.append(self._up_to("thought", END_THINK))
        start = {
            Reasoning.NONE: "",
            Reasoning.OPEN: r"thought /\n{0,2}/",
            Reasoning.POSSIBLE: rf"({self._literal(THINK)} thought /\n{{0,2}}/)?",
        }[reasoning]
        return "\n".join([f"start: {start} ({' | '.join(answers)})", *rules])

    def _call_rules(self, use: ToolUse, form: CallFormat) -> list[str]:
        """The Lark rules for tool calls. The one called `calls` begins after the first opener."""
        tools = [tool for tool in use.tools if use.only in (None, tool.name)]
        rules = []
        calls = []
        for index, tool in enumerate(tools):
            rules.append(f"arguments_{index}: %json {_schema(_arguments_schema(tool, use))}")
            calls.append(f"{self._literal(form.head.replace(NAME, tool.name))} arguments_{index}")
        rules.append(f"call: ({' | '.join(calls)}) {self._literal(form.tail + form.closer)}")
        more = ""
        if use.parallel and use.only is None and form.separator is not None:
            more = f"({self._literal(form.separator + ('' if form.listed else form.opener))} call)*"
        return [*rules, f'calls: "[" call {more} "]"' if form.listed else f"calls: call {more}"]

    def _up_to(self, rule: str, marker: str) -> str:
        """A Lark rule for any text, followed by the marker."""
        literal = self._literal(marker)
        is_text = literal.startswith('"')  # ANY could match that too, so the rule must stop at its first occurrence
        return f"{rule}{'[lazy]' if is_text else ''}: ANY {literal}"

    def _literal(self, text: str) -> str:
        """A text as Lark literals. Special tokens go by id, since in llguidance no text matches them."""
        parts = []
        for part in filter(None, re.split(r"(<[^<>]+>|\[[A-Z_]+\])", text)):
            token = self._special_id(part)
            parts.append(json.dumps(part, ensure_ascii=False) if token is None else f"<[{token}]>")
        return " ".join(parts)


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


def _schema(schema: dict[str, Any]) -> str:
    return json.dumps({**schema, "x-guidance": _JSON_STYLE}, ensure_ascii=False)


def _regex(pattern: str) -> str:
    """A pattern as a Lark literal, escaping the slashes and line breaks that would end it."""
    escaped = re.sub(r"\\.|[/\n]", lambda match: {"/": r"\/", "\n": r"\n"}.get(match[0], match[0]), pattern, flags=re.S)
    return f"/{escaped}/"
