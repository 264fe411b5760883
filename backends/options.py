"""A backend's typed options, read from `NAME=VALUE` flags and from the environment."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from .errors import StartupError
from .interface import BackendOptions


def variable_prefix(backend: str) -> str:
    return f"SLOTSERVE_{backend.upper().replace('-', '_')}_"


def parse_options(
    backend: str, declared: type[BackendOptions], flags: Sequence[str], environment: Mapping[str, str]
) -> BackendOptions:
    """Flags win over variables. An option that the backend does not declare is an error in either."""
    prefix = variable_prefix(backend)
    texts = {name.removeprefix(prefix).lower(): text for name, text in environment.items() if name.startswith(prefix)}
    for flag in flags:
        name, equals, text = flag.partition("=")
        if not equals:
            raise StartupError(f"--backend-option takes NAME=VALUE, got {flag!r}")
        texts[name.replace("-", "_")] = text

    types = {field.name: field.type for field in msgspec.structs.fields(declared)}
    values = {}
    for name, text in texts.items():
        where = f"option {name!r} ({prefix}{name.upper()})"
        if name not in types:
            raise StartupError(f"backend {backend!r} has no {where}; it has: {', '.join(types) or 'none'}")
        try:
            values[name] = _convert(text, types[name])
        except msgspec.ValidationError as error:
            raise StartupError(f"backend {backend!r}, {where}: {text!r} is not valid: {error}") from None
    return declared(**values)


def _convert(text: str, kind: Any) -> Any:
    if text.startswith("["):
        with contextlib.suppress(msgspec.DecodeError):
            return msgspec.json.decode(text, type=kind)
    return msgspec.convert(text, kind, strict=False)
