"""The syntax of a command line. It is vLLM's, which argparse cannot read: underscores, dotted JSON and lists."""

import argparse
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ..values import json_object

_FLAG = re.compile(r"(--?[a-zA-Z][\w-]*)((?:\.[^\s=]+)?)(?:=(.*))?", re.DOTALL)


class FlagError(argparse.ArgumentTypeError):
    """What is wrong with the settings, a line for each problem."""


class Given(NamedTuple):
    """A flag, and the words between it and the next."""

    flag: str  # with dashes for underscores; empty for words that follow no flag
    words: list[str]
    is_joined: bool = False  # its first word came after `=`
    path: str = ""  # of a member of its JSON value, as in --flag.member


def split(words: Sequence[str]) -> list[Given]:
    found = [Given("", [])]
    for index, word in enumerate(words):
        if word == "--":
            return [*found, Given("", list(words[index + 1 :]))]
        if match := _FLAG.fullmatch(re.sub(r"^-O(\d)$", r"-O=\1", word)):
            flag, path, value = match.groups()
            found.append(Given(flag.replace("_", "-"), [] if value is None else [value], value is not None, path[1:]))
        else:
            found[-1].words.append(word)
    return found


def with_member(whole: str, path: str, text: str) -> str:
    """The JSON object `whole` with one more member. `a.b` is nested, and `a+` is a list, split at commas."""
    *outer, name = path.removesuffix("+").split(".")
    value: Any = text.split(",") if path.endswith("+") else {"True": True, "False": False}.get(text, text)
    if value is text:
        with suppress(ValueError):
            value = json.loads(text)
    root = inner = json_object(whole)
    for key in outer:
        if not isinstance(inner := inner.setdefault(key, {}), dict):
            raise FlagError(f"{key} has both a value and members")
    inner[name] = value
    return json.dumps(root)


def unlisted(texts: Iterable[str]) -> Iterator[str]:
    """The texts, with any JSON list of strings among them spread out."""
    for text in texts:
        if not text.lstrip().startswith("["):
            yield text
            continue
        try:
            yield from map(str, json.loads(text))
        except ValueError:
            raise FlagError(f"{text} is not a JSON list; its strings need double quotes") from None
