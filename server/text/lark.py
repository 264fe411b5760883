"""Builds a grammar in llguidance's Lark, in which markup may be tokens or text."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from .markup import MARKER

# With free whitespace, a model that is unsure can pad until it runs out of tokens.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Lark:
    """The rules of one grammar. `special_id` gives the id of a marker that llguidance counts as special."""

    def __init__(self, special_id: Callable[[str], int | None]) -> None:
        self._special_id = special_id
        self._lines = [r"ANY: /(.|\n)*/"]
        self._names: dict[tuple[str, str, str], str] = {}
        self._count = 0

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def new_name(self, prefix: str = "r") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def rule(self, body: str) -> str:
        return self._named("r", "", body)

    def terminal(self, body: str) -> str:
        return self._named("T", "", body)

    def json(self, schema: dict[str, Any]) -> str:
        return self.rule(f"%json {styled(schema)}")

    def nested(self, grammar: str) -> str:
        return self.rule(f"%lark {{\n{grammar}\n}}")

    def literal(self, markup: str, fill: Mapping[str, str] | None = None) -> str:
        """Markup as literals, with each word of `fill` replaced. Special tokens go by id: no text matches them."""
        literals = []
        for part in self._parts(markup):
            if isinstance(part, int):
                literals.append(f"<[{part}]>")
                continue
            for word, text in (fill or {}).items():
                part = part.replace(word, text)
            literals.append(quoted(part))
        return " ".join(literals)

    def closed_by(self, body: str, marker: str) -> str:
        """Text that matches a terminal, and then a marker, which the text does not hold."""
        first, *rest = self._parts(marker)
        if isinstance(first, int):
            return f"{body} {self.literal(marker)}"
        if rest:  # the lexer takes the longest match, so the text before a token has to be in the same terminal
            return f"{self.terminal(f'{body} {quoted(first)}')} {self.literal(marker.removeprefix(first))}"
        if body != "ANY" or marker != marker.strip():
            body = self.terminal(f"{body} & ~(ANY {quoted(marker.strip())} ANY)")
        return self._named("r", "[lazy]", f"{body} {quoted(marker)}")

    def _named(self, prefix: str, option: str, body: str) -> str:
        if (name := self._names.get((prefix, option, body))) is None:
            name = self._names[prefix, option, body] = self.new_name(prefix)
            self.define(name + option, body)
        return name

    def _parts(self, markup: str) -> list[int | str]:
        """The markup as ids of special tokens, and the text between them."""
        parts: list[int | str] = []
        for piece in filter(None, re.split(f"({MARKER.pattern})", markup)):
            if MARKER.fullmatch(piece) and (token := self._special_id(piece)) is not None:
                parts.append(token)
            elif parts and isinstance(parts[-1], str):
                parts[-1] += piece
            else:
                parts.append(piece)
        return parts


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def either(*options: str) -> str:
    return f"({' | '.join(options)})"


def styled(schema: dict[str, Any]) -> str:
    return json.dumps({**schema, "x-guidance": _JSON_STYLE}, ensure_ascii=False)


def regex(pattern: str) -> str:
    """A pattern as a Lark literal, escaping the slashes and line breaks that would end it."""
    escaped = re.sub(r"\\.|[/\n]", lambda match: {"/": r"\/", "\n": r"\n"}.get(match[0], match[0]), pattern, flags=re.S)
    return f"/{escaped}/"
