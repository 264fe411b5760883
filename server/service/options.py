"""Settings that each backend has an option of its own for."""

from collections.abc import Iterator
from typing import get_args

import msgspec

from ...backends import Backend, StartupError, StepBackend
from ..settings import LoadSettings

_GRAPH_SWITCHES = ("cuda_graphs", "graphs")


def implied_options(settings: LoadSettings, name: str, kind: type[Backend]) -> list[str]:
    """--kv-cache-dtype and --enforce-eager as `NAME=VALUE`. Raises `StartupError` if the backend lacks them."""
    implied = list(_implied(settings, name, kind))
    given = dict(option.replace("-", "_").lower().partition("=")[::2] for option in settings.backend_option)
    for flag, option, value in implied:
        if given.get(option, value) != value:
            raise StartupError(f"{flag} sets the option {option} to {value}; leave it or --backend-option out")
    return [f"{option}={value}" for _, option, value in implied]


def _implied(settings: LoadSettings, name: str, kind: type[Backend]) -> Iterator[tuple[str, str, str]]:
    types = {field.name: field.type for field in msgspec.structs.fields(kind.Options)}
    offered = get_args(types.get("kv_dtype")) or ("auto",)
    asked = settings.kv_cache_dtype
    if asked != "auto" and asked in offered:
        yield "--kv-cache-dtype", "kv_dtype", asked
    elif asked != "auto" and not ("auto" in offered and asked == settings.dtype):  # `auto` is the model's precision
        raise StartupError(f"the {name} backend does not support --kv-cache-dtype {asked}; use {' or '.join(offered)}")
    if settings.enforce_eager:
        switches = [option for option in _GRAPH_SWITCHES if option in types]
        if not switches and not issubclass(kind, StepBackend):  # ours record graphs only where they have a switch
            raise StartupError(f"the {name} backend does not support --enforce-eager; use its own options")
        yield from (("--enforce-eager", option, "false") for option in switches)
