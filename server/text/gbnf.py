"""Translates llama.cpp's GBNF into llguidance's Lark.

llguidance has a converter, but it garbles escapes, and lexes even a grammar with no recursion in greedy pieces, so
that `word "s"` can never end. Here such a grammar becomes one terminal, which is exact.
"""

import re
from collections.abc import Iterator

from ...backends.machine.threads import check_interrupt
from .lark import quoted

_BLANK = r"(?:\s|#[^\n]*(?:\n|$))"
_TOKEN = re.compile(
    r"""(?P<blank>\s+|\#[^\n]*)
      | (?P<repeat>[*+?]|\{\s*\d+\s*(?:,\s*(?:\d+\s*)?)?\})
      | (?P<defined>[\w-]+)\s*::=
      | (?P<name>[\w-]+)
      | (?P<literal>"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')
      | (?P<set>\[(?:\\.|[^\]\\])+\])
      | (?P<sign>[()|.])""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\?.", re.DOTALL)
_ESCAPED = {"n": "\n", "r": "\r", "t": "\t"}

Token = tuple[str, str]  # a group of `_TOKEN`, and its text


class GbnfError(ValueError):
    """The message completes "the grammar ..."."""


def is_gbnf(text: str) -> bool:
    return re.match(rf"{_BLANK}*[\w-]+\s*::=", text) is not None


def gbnf_as_lark(text: str) -> str:
    """The same grammar in Lark, for a text that `is_gbnf`."""
    rules: dict[str, list[Token]] = {}
    body: list[Token] = []
    for kind, value in _tokens(text):
        if kind == "defined":
            body = rules[value] = []
        else:
            body.append((kind, value))
    uses = {name: {value for kind, value in body if kind == "name"} for name, body in rules.items()}
    if missing := {"root"}.union(*uses.values()) - rules.keys():
        raise GbnfError(f"has no rule {min(missing)[:64]!r}")
    regular = _without_recursion(uses)
    names = {name: f"{'G' if name in regular else 'g'}{number}" for number, name in enumerate(rules)}
    lines = [f"{names[name]}: {_expression(name, body, names)}" for name, body in rules.items()]
    return "\n".join([f"start: {names['root']}", *lines])


def _tokens(text: str) -> Iterator[Token]:
    position = 0
    while position < len(text):
        check_interrupt()
        if (match := _TOKEN.match(text, position)) is None:
            line = text.count("\n", 0, position) + 1
            raise GbnfError(f"cannot be read at line {line}, from {text[position : position + 20]!r}")
        position = match.end()
        if (kind := str(match.lastgroup)) != "blank":
            yield kind, match[kind]


def _without_recursion(uses: dict[str, set[str]]) -> set[str]:
    """The rules that lead to no cycle."""
    users: dict[str, list[str]] = {name: [] for name in uses}
    for name, used in uses.items():
        for other in used:
            users[other].append(name)
    unsettled = {name: len(used) for name, used in uses.items()}
    found = [name for name in uses if not unsettled[name]]
    for name in found:  # which grows meanwhile
        for user in users[name]:
            unsettled[user] -= 1
            if not unsettled[user]:
                found.append(user)
    return set(found)


def _expression(rule: str, body: list[Token], names: dict[str, str]) -> str:
    parts: list[str] = []
    depth = 0
    previous = "("
    for kind, value in [*body, ("end", "")]:
        is_first = previous in ("(", "|")
        depth += (value == "(") - (value == ")")
        if depth < 0 or (kind == "end" and depth) or (kind == "repeat" and is_first):
            raise GbnfError(f"has a stray {value or '('!r} in the rule {rule[:64]!r}")
        if is_first and value in ("", "|", ")"):
            parts.append('""')
        parts.append(names[value] if kind == "name" else _in_lark(kind, value))
        previous = value
    return " ".join(parts)


def _in_lark(kind: str, value: str) -> str:
    if kind == "literal":
        return quoted("".join(map(_unescaped, _CHARACTER.findall(value[1:-1]))))
    if kind == "set":
        negation = "^" if value[1] == "^" else ""
        items = _CHARACTER.findall(value[1 + len(negation) : -1])
        spelled = [f"\\x{{{ord(_unescaped(item)):x}}}" for item in items]
        for at in range(1, len(items) - 1):
            if items[at] == "-" and "-" not in spelled[max(at - 2, 0) : at]:
                spelled[at] = "-"
        return f"/[{negation}{''.join(spelled)}]/" if items else "/(?s:.)/"
    return "/(?s:.)/" if value == "." else "".join(value.split())


def _unescaped(item: str) -> str:
    if len(item) > 2:
        code = int(item[2:], 16)
        if code > 0x10FFFF or 0xD800 <= code <= 0xDFFF:
            raise GbnfError(f"has {item!r}, which is no character")
        return chr(code)
    return _ESCAPED.get(item[1], item[1]) if len(item) == 2 else item
