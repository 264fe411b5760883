"""Parsers of settings' values. Each takes a flag's text, and raises `argparse.ArgumentTypeError`."""

import argparse
import difflib
import json
import math
import re
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Any


def number(kind: type[int] | type[float], low: float, high: float = math.inf) -> Callable[[str], Any]:
    def parse(text: str) -> float:
        try:
            value = kind(_expanded(text) if kind is int else text)
        except ValueError:
            raise argparse.ArgumentTypeError(f"{text!r} is not a {'whole ' if kind is int else ''}number") from None
        if not low <= value <= high:
            bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
            raise argparse.ArgumentTypeError(f"must be {bounds}, and is {text}")
        return value

    return parse


def _expanded(text: str) -> str | int:
    """As in vLLM, 4k is 4,000 and 4K is 4,096."""
    if match := re.fullmatch(r"(\d{1,12}(?:\.\d{1,12})?)([kmg])", text):
        return int(Decimal(match[1]) * 1000 ** (1 + "kmg".index(match[2])))
    if match := re.fullmatch(r"(\d{1,12})([KMG])", text):
        return int(match[1]) << 10 * (1 + "KMG".index(match[2]))
    return text


def one_of(*choices: str, advice: str = "", **synonyms: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        choice = synonyms.get(text.lower(), text.lower())
        if choice not in choices:
            raise argparse.ArgumentTypeError(f"must be one of {', '.join(choices)}, and is {text!r}{advice}")
        return choice

    return parse


def like(pattern: str, form: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise argparse.ArgumentTypeError(f"must be {form}, and is {text!r}")
        return text

    return parse


def switch(text: str) -> bool:
    return one_of("true", "false", "1", "0", "yes", "no", on="true", off="false")(text) in ("true", "1", "yes")


def word(text: str) -> str:
    if not text or text != "".join(text.split()):
        raise argparse.ArgumentTypeError("must not be empty or hold whitespace")
    return text


def secret(text: str) -> str:
    """A file's last newline is no part of it."""
    if len(text.strip()) < 16:
        raise argparse.ArgumentTypeError("must have at least 16 characters; `openssl rand -hex 32` makes one")
    return text.strip()


def count_or_auto(text: str) -> int | None:
    return None if text.lower() in ("auto", "-1") else int(count(text))


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("must be a JSON object")
    return value


def closest(given: str, known: Iterable[str], prefix: str = "") -> str:
    """The end of a sentence that suggests one of `known`, or nothing. A `prefix` that all share counts for nothing."""
    given = given.removeprefix(prefix)
    names = sorted(name.removeprefix(prefix) for name in known)
    found = difflib.get_close_matches(given, names, 1, 0.7) or [name for name in names if name.startswith(given)]
    return f"; did you mean {prefix}{found[0]}?" if found else ""


count = number(int, 1, 2**31 - 1)
seconds = number(float, 0, 1e6)
timeout = number(float, 0.01, 1e6)
