"""The text of --help."""

import argparse
from dataclasses import fields
from typing import Any

from ..settings import LoadSettings
from ..values import json_object, switch

_EPILOG = (
    "Each flag also reads SLOTSERVE_<FLAG>, such as SLOTSERVE_MAX_MODEL_LEN; MODEL reads SLOTSERVE_MODEL. "
    "The flags of `vllm serve` are taken too, or refused with what to use instead."
)


def describe(kind: type[LoadSettings], command: str, description: str | None) -> str:
    parser = argparse.ArgumentParser(prog=command, description=description, epilog=_EPILOG)
    parser.add_argument("--config", metavar="FILE", help="read settings from YAML, under the names of their flags")
    section = parser.add_argument_group("model")
    for setting in fields(kind):
        if title := setting.metadata["section"]:
            section = parser.add_argument_group(title)
        text = setting.metadata["help"]
        if setting.name == "model":
            section.add_argument("model", nargs="?", metavar="MODEL", help=text)
            continue
        metavar = "JSON" if setting.metadata["parse"] is json_object else setting.name.rpartition("_")[2].upper()
        form: dict[str, Any] = {"metavar": metavar, "nargs": "+" if setting.metadata["is_list"] else None}
        if setting.metadata["parse"] is switch:
            form = {"action": argparse.BooleanOptionalAction}
        default = f" (default: {'on' if setting.default is True else setting.default})" if setting.default else ""
        section.add_argument(f"--{setting.name.replace('_', '-')}", help=text + default, **form)
    return parser.format_help()
