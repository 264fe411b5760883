"""Tools that a client runs, and declares by type alone. Their makers' models know the arguments; ours must be told."""

from typing import Literal

import msgspec
from msgspec import UNSET, Struct, UnsetType

from ..text.tools.formats import Tool


class LocalShell(Struct):
    """Run a program, given as its name and arguments, such as ["bash", "-c", "ls"]."""

    command: list[str]
    env: dict[str, str] = {}
    timeout_ms: int | UnsetType = UNSET
    working_directory: str | UnsetType = UNSET


class Shell(Struct):
    """Run shell commands, one after another."""

    commands: list[str]
    timeout_ms: int | UnsetType = UNSET
    max_output_length: int | UnsetType = UNSET


class ApplyPatch(Struct):
    """Create, change or delete a file. Each line of `diff` begins with +, - or a space, and each hunk with @@."""

    type: Literal["create_file", "update_file", "delete_file"]
    path: str
    diff: str = ""


class Bash(Struct):
    """Run a command in a bash session that keeps its state, or restart the session."""

    command: str | UnsetType = UNSET
    restart: bool | UnsetType = UNSET


class _FileCommand(Struct, kw_only=True):
    file_text: str | UnsetType = UNSET
    old_str: str | UnsetType = UNSET
    new_str: str | UnsetType = UNSET
    insert_line: int | UnsetType = UNSET
    insert_text: str | UnsetType = UNSET
    view_range: list[int] | UnsetType = UNSET


class TextEditor(_FileCommand):
    """View a file or folder, create a file, replace the one occurrence of old_str, or insert text after a line."""

    command: Literal["view", "create", "str_replace", "insert"]
    path: str


class Memory(_FileCommand):
    """Read and edit the files under /memories, which outlast the conversation. Only rename takes two paths."""

    command: Literal["view", "create", "str_replace", "insert", "delete", "rename"]
    path: str | UnsetType = UNSET
    old_path: str | UnsetType = UNSET
    new_path: str | UnsetType = UNSET


def as_function(name: str, arguments: type[Struct]) -> Tool:
    """The function that takes these arguments. Their docstring is what the model reads of it."""
    schema = msgspec.json.schema_components([arguments])[1][arguments.__name__]
    return Tool(name, schema["description"], {key: schema[key] for key in ("type", "properties", "required")})
