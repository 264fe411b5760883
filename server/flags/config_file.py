"""The YAML file of --config: a mapping from flags' names to their values."""

import json
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import NamedTuple

import yaml

from ..settings import ServeSettings
from ..values import json_object
from .vllm_table import SPELLINGS
from .words import FlagError

MAX_BYTES = 2**20
MAX_MODELS = 64
_PAIRS = ("backend-option", "lora-modules")  # these take NAME=VALUE, and so a mapping too
_PLAIN = {one.name.replace("_", "-") for one in fields(ServeSettings) if one.metadata["parse"] is not json_object}


class Words(NamedTuple):
    """The file as command lines."""

    shared: list[str]
    models: list[list[str]]  # one for each entry of `models`


def read_words(path: str) -> Words:
    try:
        with Path(path).open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise FlagError(f"exceeds the limit of {MAX_BYTES} bytes")
        return _parted(yaml.SafeLoader(data))
    except OSError as error:
        raise FlagError(f"cannot be read: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:  # its own message quotes the line, which may hold a key
        line = f"line {error.problem_mark.line + 1} " if error.problem_mark else ""
        raise FlagError(f"{line}is not valid YAML: {error.problem}") from None
    except yaml.YAMLError:
        raise FlagError("is not text in UTF-8, or in UTF-16 with its byte-order mark") from None
    except (ValueError, RecursionError) as error:
        raise FlagError(f"holds a value that cannot be read: {error}") from None


def _parted(loader: yaml.SafeLoader) -> Words:
    root = loader.get_single_node()
    if root is None:
        return Words([], [])
    if not isinstance(root, yaml.MappingNode):
        raise FlagError("must hold lines such as `max-model-len: 4096`")
    lists = [pair for pair in root.value if pair[0].value == "models"]
    shared = list(_words(loader, [pair for pair in root.value if pair not in lists]))
    if not lists:
        return Words(shared, [])
    key, entries = lists[-1]
    if len(lists) > 1:
        raise FlagError(f"line {key.start_mark.line + 1} sets models again")
    if not isinstance(entries, yaml.SequenceNode) or not 0 < len(entries.value) <= MAX_MODELS:
        raise FlagError(f"line {key.start_mark.line + 1}: models takes 1 to {MAX_MODELS} entries like `- model: NAME`")
    return Words(shared, [_entry(loader, node) for node in entries.value])


def _entry(loader: yaml.SafeLoader, node: yaml.Node) -> list[str]:
    if isinstance(node, yaml.MappingNode):
        return list(_words(loader, node.value))
    if isinstance(node, yaml.ScalarNode):
        return [f"--model={node.value}"]
    raise FlagError(f"line {node.start_mark.line + 1}: an entry of models is a name, or lines such as `model: NAME`")


def _words(loader: yaml.SafeLoader, pairs: list[tuple[yaml.Node, yaml.Node]]) -> Iterator[str]:
    seen = set()
    for key, value in pairs:
        name = str(key.value).lstrip("-").replace("_", "-")
        line = f"line {key.start_mark.line + 1}"
        if not name.replace("-", "_").replace(".", "_").isidentifier() or not name.isascii():
            raise FlagError(f"{line} does not begin with the name of a flag")
        if name in seen:
            raise FlagError(f"{line} sets {name} again")
        seen.add(name)
        if isinstance(value, yaml.MappingNode) and name in _PAIRS:
            texts = [f"{inner.value}={_text(loader, node)}" for inner, node in value.value]
        elif isinstance(value, yaml.MappingNode) and name in _PLAIN:
            raise FlagError(f"{line}: {name} takes no mapping")
        else:
            nodes = value.value if isinstance(value, yaml.SequenceNode) else [value]
            texts = [_text(loader, node) for node in nodes if not node.tag.endswith(":null")]
        dashes = "-" if f"-{name.partition('.')[0]}" in SPELLINGS else "--"
        yield from (f"{dashes}{str(key.value).lstrip('-')}={text}" for text in texts)


def _text(loader: yaml.SafeLoader, node: yaml.Node) -> str:
    """A plain value as it was typed, since YAML would make 3.1 of the name 3.10, and false of `off`. Else JSON."""
    if isinstance(node, yaml.ScalarNode):
        return str(node.value)
    return json.dumps(loader.construct_document(node), default=str)
