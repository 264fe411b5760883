"""Compiles what a request demands of its reply, a format or a tool call, into one grammar."""

import json
import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from llguidance import LLMatcher, LLTokenizer

from ...sampling import Grammar, InvalidParameterError
from .reasoning import END_THINK, THINK, Reasoning
from .tokenizer import Tokenizer
from .tools.formats import NAME, NO_PARAMETERS, CallFormat, Tool

MAX_GRAMMAR_CHARACTERS = 256 * 1024
MAX_PATTERN_CHARACTERS = 4096
MAX_PROPERTIES = 5000
MAX_REFERENCES = 400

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
        escaped = (re.sub(r"[\\.+*?()|\[\]{}^$#&~-]", r"\\\g<0>", option) for option in options)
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


class GrammarCompiler:
    """Slow, and safe to call from any thread."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_ids: frozenset[int]) -> None:
        self._tokenizer, self._vocab_size, self._end_ids = tokenizer, vocab_size, end_ids
        self._lock = threading.Lock()
        self._vocabulary: LLTokenizer | None = None

    def compile(
        self, output: OutputFormat | None, use: ToolUse, call_format: CallFormat, reasoning: Reasoning
    ) -> Grammar | None:
        if output is None and not use.is_enforced:
            return None
        field = output.field if output and not use.is_enforced else "tools"
        if not self._end_ids:
            raise InvalidParameterError(field, f"{field} needs an end token, and this model's files name none")
        if output and output.kind == "json":
            _check_schemas([output.value], output.field)
        elif output and not output.is_choice:
            _check_pattern(output.value, output.field)
        _check_schemas([_arguments_schema(tool, use) for tool in use.tools if use.only in (None, tool.name)], "tools")
        if output and not use.tools and reasoning is Reasoning.NONE:
            grammar = Grammar(output.kind, _schema(output.value) if output.kind == "json" else output.value)
        else:
            grammar = Grammar("lark", self._lark(output, use, call_format, reasoning))
        if len(grammar.source) > MAX_GRAMMAR_CHARACTERS:
            raise InvalidParameterError(field, f"{field} exceeds the limit of {MAX_GRAMMAR_CHARACTERS} characters")
        read: Any = {
            "json": LLMatcher.grammar_from_json_schema,
            "regex": LLMatcher.grammar_from_regex,
            "lark": LLMatcher.grammar_from_lark,
        }[grammar.kind]
        try:
            matcher = LLMatcher(self._load_vocabulary(), read(grammar.source), log_level=0)
            matcher.compute_bitmask()  # some faults, such as a schema that only refers to itself, show only now
            problem = matcher.get_error()
        except ValueError as error:
            problem = str(error)
        if problem:
            problem = re.split(r"<backtrace>|[Ss]tack backtrace:|<state>", problem)[0]
            raise InvalidParameterError(field, f"{field} cannot be enforced: {' '.join(problem.split())[:400]}")
        return grammar._replace(compiled=matcher)

    def _lark(self, output: OutputFormat | None, use: ToolUse, call_format: CallFormat, reasoning: Reasoning) -> str:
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
        elif not use.required and call_format.opener:
            rules.append(self._up_to("lead", call_format.opener))
            answers = ["ANY", "lead calls"]
        elif not use.required:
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
        """`calls` begins after the first opener."""
        tools = [tool for tool in use.tools if use.only in (None, tool.name)]
        rules, calls = [], []
        for index, tool in enumerate(tools):
            rules.append(f"arguments_{index}: %json {_schema(_arguments_schema(tool, use))}")
            calls.append(f"{self._literal(form.head.replace(NAME, tool.name))} arguments_{index}")
        rules.append(f"call: ({' | '.join(calls)}) {self._literal(form.tail + form.closer)}")
        more = ""
        if use.parallel and use.only is None and form.separator is not None:
            more = f"({self._literal(form.separator + ('' if form.listed else form.opener))} call)*"
        return [*rules, f'calls: "[" call {more} "]"' if form.listed else f"calls: call {more}"]

    def _up_to(self, rule: str, marker: str) -> str:
        """Any text, then the marker."""
        literal = self._literal(marker)
        return f"{rule}{'[lazy]' if literal.startswith(chr(34)) else ''}: ANY {literal}"

    def _literal(self, text: str) -> str:
        """Text can never match a token that llguidance counts as special, so those go by id."""
        parts = []
        for part in filter(None, re.split(r"(<[^<>]+>|\[[A-Z_]+\])", text)):
            token = self._tokenizer.inner.token_to_id(part)
            special = token is not None and self._load_vocabulary().is_special_token(token)
            parts.append(f"<[{token}]>" if special else json.dumps(part, ensure_ascii=False))
        return " ".join(parts)

    def _load_vocabulary(self) -> LLTokenizer:
        with self._lock:
            if self._vocabulary is None:
                inner = self._tokenizer.inner
                size = max(self._vocab_size, inner.get_vocab_size())
                self._vocabulary = LLTokenizer(inner.to_str(), n_vocab=size, eos_token=min(self._end_ids))
            return self._vocabulary


def _arguments_schema(tool: Tool, use: ToolUse) -> dict[str, Any]:
    return {**(tool.parameters or NO_PARAMETERS if use.required or tool.strict else {}), "type": "object"}


def _check_schemas(schemas: Sequence[dict[str, Any]], field: str) -> None:
    """Refuses what llguidance would take too long, or too deep a stack, to compile."""
    properties = 0
    for schema in schemas:
        references = 0
        unvisited: list[Any] = [schema]
        while unvisited:
            node = unvisited.pop()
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


def _check_pattern(pattern: object, field: str) -> None:
    if isinstance(pattern, str) and len(pattern) > MAX_PATTERN_CHARACTERS:
        raise InvalidParameterError(
            field, f"a pattern in {field} exceeds the limit of {MAX_PATTERN_CHARACTERS} characters"
        )


def _schema(schema: dict[str, Any]) -> str:
    return json.dumps({**schema, "x-guidance": _JSON_STYLE}, ensure_ascii=False)


def _regex(pattern: str) -> str:
    """As a Lark literal, which ends at a bare slash or a line break."""
    escaped = re.sub(r"\\.|[/\n]", lambda match: {"/": r"\/", "\n": r"\n"}.get(match[0], match[0]), pattern, flags=re.S)
    return f"/{escaped}/"
