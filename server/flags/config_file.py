"""The YAML file of --config: a mapping from flags' names to their values."""

import json
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path

import yaml

from ..settings import ServeSettings
from ..values import json_object
from .vllm_table import SPELLINGS
from .words import FlagError

MAX_BYTES = 2**20
_PAIRS = ("backend-option", "lora-modules")  # these take NAME=VALUE, and so a mapping too
_PLAIN = {one.name.replace("_", "-") for one in fields(ServeSettings) if one.metadata["parse"] is not json_object}


def read_words(path: str) -> list[str]:
    """The file as a command line."""
    try:
        with Path(path).open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise FlagError(f"exceeds the limit of {MAX_BYTES} bytes")
        return list(_words(yaml.SafeLoader(data)))
    except OSError as error:
        raise FlagError(f"cannot be read: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:  # its own message quotes the line, which may hold a key
        line = f"line {error.problem_mark.line + 1} " if error.problem_mark else ""
        raise FlagError(f"{line}is not valid YAML: {error.problem}") from None
    except yaml.YAMLError:
        raise FlagError("is not text in UTF-8, or in UTF-16 with its byte-order mark") from None
    except (ValueError, RecursionError) as error:
        raise FlagError(f"holds a value that cannot be read: {error}") from None


def _words(loader: yaml.SafeLoader) -> Iterator[str]:
    root = loader.get_single_node()
    if root is None:
        return
    if not isinstance(root, yaml.MappingNode):
        raise FlagError("must hold lines such as `max-model-len: 4096`")
    seen = set()
    for key, value in root.value:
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
