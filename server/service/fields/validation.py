"""Holds decoded JSON to a struct of fields, with errors that name the field."""

import re
from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec

from ....sampling import InvalidParameterError
from ...text.json_reader import JsonReader

B = TypeVar("B", bound=msgspec.Struct)

_BYTES_PER_TOKEN_ID = 5  # in JSON, as few as a real prompt averages
_MIN_TOKEN_IDS = 8 * 2**20 // _BYTES_PER_TOKEN_ID
_UNITS = {"str": "characters", "array": "items", "object": "members"}


def reader_for(kind: type[msgspec.Struct], max_bytes: int) -> JsonReader:
    """A reader for a `kind` of up to `max_bytes`. It allows more values where they may be token ids."""
    if getattr(kind, "takes_token_ids", False):
        return JsonReader(max(_MIN_TOKEN_IDS, max_bytes // _BYTES_PER_TOKEN_ID))
    return JsonReader()


def validated(body: Any, kind: type[B]) -> B:
    """`body` as a `kind`. Refuses a wrong value, and a field that we know of and do not offer."""
    try:
        typed = msgspec.convert(body, kind)
    except msgspec.ValidationError as error:
        raise _named(str(error)) from None
    for name, harmless in _not_offered(kind).items():
        if name in body and body[name] not in (None, "", [], {}, *harmless):
            raise InvalidParameterError(name, f"{name} is not supported")
    return typed


def unknown_fields(body: dict[str, Any], kind: type[msgspec.Struct]) -> Iterator[str]:
    not_offered = _not_offered(kind)
    return (name for name in body if name not in kind.__struct_encode_fields__ and name not in not_offered)


def _not_offered(kind: type[msgspec.Struct]) -> dict[str, tuple[Any, ...]]:
    return getattr(kind, "not_offered", {})


def _named(problem: str) -> InvalidParameterError:
    """An error that names the field, from msgspec's message, which ends with the path of the value."""
    path = re.search(r" - at `(?:key` in `)?\$\.((\w+)[^`]*)`$", problem[-1000:])
    if path is None:
        missing = re.match(r"Object missing required field `(\w+)`", problem)
        return InvalidParameterError(missing[1] if missing else None, problem)
    if too_long := re.match(r"Expected `(\w+)` of length <= (\d+)", problem):
        what = f"a key of {path[1]}" if "`key`" in path[0] else path[1]
        return InvalidParameterError(path[2], f"{what} exceeds the limit of {too_long[2]} {_UNITS[too_long[1]]}")
    return InvalidParameterError(path[2], problem.replace("`$.", "`"))
