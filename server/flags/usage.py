"""The text of --help."""

import argparse
from dataclasses import fields
from typing import Any

from ..settings import LoadSettings, Settings
from ..values import json_object, switch

_EPILOG = (
    "Each flag also reads SLOTSERVE_<FLAG>, such as SLOTSERVE_MAX_MODEL_LEN; MODEL reads SLOTSERVE_MODEL. "
    "The flags of `vllm serve` are taken too, or refused with what to use instead."
)
_RELAY_EPILOG = "Each flag also reads SLOTSERVE_<FLAG>, such as SLOTSERVE_API_KEY; URL reads SLOTSERVE_UPSTREAM."
_POSITIONAL = {"model": "MODEL", "upstream": "URL"}


def describe(kind: type[Settings], command: str, description: str | None) -> str:
    return parser_for(kind, command, description).format_help()


def parser_for(kind: type[Settings], command: str, description: str | None = None) -> argparse.ArgumentParser:
    has_model = issubclass(kind, LoadSettings)
    epilog = _EPILOG if has_model else _RELAY_EPILOG
    parser = argparse.ArgumentParser(prog=command, description=description, epilog=epilog, allow_abbrev=False)
    if has_model:
        parser.add_argument("--config", metavar="FILE", help="read settings from YAML, under the names of their flags")
    section = parser.add_argument_group("model")
    for setting in fields(kind):
        if title := setting.metadata["section"]:
            section = parser.add_argument_group(title)
        text = setting.metadata["help"]
        if setting.name in _POSITIONAL:
            section.add_argument(setting.name, nargs="?", metavar=_POSITIONAL[setting.name], help=text)
            continue
        metavar = "JSON" if setting.metadata["parse"] is json_object else setting.name.rpartition("_")[2].upper()
        form: dict[str, Any] = {"metavar": metavar}
        if setting.metadata["is_list"]:  # the relay's are repeated, so that none swallows its URL
            form |= {"nargs": "+"} if has_model else {"action": "append"}
        if setting.metadata["parse"] is switch:
            form = {"action": argparse.BooleanOptionalAction}
        default = f" (default: {'on' if setting.default is True else setting.default})" if setting.default else ""
        section.add_argument(f"--{setting.name.replace('_', '-')}", help=text + default, **form)
    return parser
