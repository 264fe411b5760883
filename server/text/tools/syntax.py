"""The two ways to write a call's arguments: as literals in the manner of JSON, and as tags around bare text."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

KEY = "KEY"  # stands in a tag for the parameter's name

Own = Callable[[str], str]  # applied to the format's own markup, and not to what the client gave


class UnfinishedError(Exception):
    """A call's arguments break off, or go on in a way that cannot be read."""


@dataclass(frozen=True)
class Literals:
    open: str = "{"
    close: str = "}"
    assign: str = ": "
    comma: str = ", "
    raw_quote: str = ""  # around strings, which then have no escapes

    @property
    def markup(self) -> tuple[str, ...]:
        return (self.raw_quote,)

    def write(self, arguments: Any, own: Own) -> str:
        if self is JSON or not isinstance(arguments, dict):
            return as_json(arguments)
        members = (f"{key}{self.assign}{self._value(value, own)}" for key, value in arguments.items())
        return f"{self.open}{self.comma.join(members)}{self.close}"

    def _value(self, value: Any, own: Own) -> str:
        if not self.raw_quote:
            return repr(value) if value is None or isinstance(value, bool) else as_json(value)
        if isinstance(value, str):
            return f"{own(self.raw_quote)}{value}{own(self.raw_quote)}"
        if isinstance(value, list):
            return f"[{self.comma.join(self._value(item, own) for item in value)}]"
        return self.write(value, own)


JSON = Literals()
KEYWORDS = Literals("(", ")", "=")  # Python's
GEMMA_VALUES = Literals(assign=":", comma=",", raw_quote='<|"|>')


@dataclass(frozen=True)
class Tags:
    """An argument is `key`, its value and `end`. A string is bare, so only the schema tells it from other JSON."""

    key: str
    end: str
    json_key: str = ""  # in place of `key` before any value but a string, where the format says which it is
    python_words: bool = False  # the template writes True, False and None

    @property
    def markup(self) -> tuple[str, ...]:
        return (self.key, self.end, self.json_key)

    @property
    def words(self) -> dict[str, str]:
        """The words that stand for a value, with its type."""
        python = {"True": "boolean", "False": "boolean", "None": "null"} if self.python_words else {}
        return {"true": "boolean", "false": "boolean", "null": "null", **python}

    def write(self, arguments: Mapping[str, Any], own: Own) -> str:
        written = []
        for key, value in arguments.items():
            tag, text = (self.key, value) if isinstance(value, str) else (self.json_key or self.key, as_json(value))
            written += [own(tag).replace(KEY, key), text, own(self.end)]
        return "".join(written)


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
