"""What a constrained request may say."""

from typing import Literal, NamedTuple


class Grammar(NamedTuple):
    kind: Literal["json", "regex", "lark"]  # a JSON schema, a regular expression, or llguidance's Lark
    source: str
