"""What can be read without serving: the public Python names, the backends' options and the chart's values."""

import dataclasses
import enum
import importlib
import inspect
import json
import re
from importlib.metadata import entry_points
from pathlib import Path

import msgspec
import yaml

import slotserve.server

from .facts import NEEDS, of_schema

CHECKOUT = Path(slotserve.server.__file__).resolve().parents[1]  # of the code under test, which may be a release
CHART = CHECKOUT / "deploy/chart"
# The server builds the first two, so they may gain fields that have no default. The last is a protocol.
_NOT_CONSTRUCTED = {"SlotBuffer", "Draws", "LogitsProcessor"}


def python_names():
    """Of the names that the architecture page lists."""
    facts = {}
    for module, row in re.findall(r"^\| `(slotserve[\w.]*)` \|(.*)", _public_section(), re.M):
        for name in re.findall(r"`(\w+)`", row):
            thing = getattr(importlib.import_module(module), name)
            if inspect.isfunction(thing):
                facts[f"{module}.{name}"] = _signature(thing)
            elif inspect.isclass(thing) and thing.__module__.startswith("slotserve") and thing.__name__ == name:
                facts |= _class(f"{module}.{name}", thing)
            else:
                facts[f"{module}.{name}"] = set()  # an alias
    return facts


def backend_options():
    facts = {}
    for entry in entry_points(group="slotserve.backends"):
        if entry.dist.name == "slotserve":
            schema = msgspec.json.schema(entry.load().Options)
            facts |= of_schema(schema, entry.name, schema)
    return facts


def chart_schema():
    return json.loads((CHART / "values.schema.json").read_text())


def chart_values():
    schema = chart_schema()
    facts = of_schema(schema, "values", schema)
    templates = "".join(file.read_text() for file in (CHART / "templates").iterdir())
    words = set(re.findall(r"[.\"](\w+)", templates))
    for path in facts:
        if path.rpartition(".")[2] in words:
            facts[path].add("named by a template")
    return facts


def chart_examples():
    files = (CHART / "values.yaml", CHECKOUT / "deploy/mixed-fleet.yaml")
    return {file.name: yaml.safe_load(file.read_text()) for file in files}


def _public_section():
    return (CHECKOUT / "docs/architecture.md").read_text().partition("## The public Python surface")[2]


def _class(path, kind):
    if issubclass(kind, enum.Enum):
        return {path: set(kind.__members__)}
    own = {f"is a {base.__name__}" for base in kind.__mro__[1:] if issubclass(base, Exception | tuple)}
    own |= {NEEDS + name for name in getattr(kind, "__abstractmethods__", ())}
    if dataclasses.is_dataclass(kind):
        own |= {field.name for field in dataclasses.fields(kind)}
    facts = {path: own}
    ours = [base for base in kind.__mro__ if base.__module__.startswith("slotserve")]
    members = {name for base in ours for name in vars(base)}
    for name in members:
        if not name.startswith("_") or name in ("__aenter__", "__aexit__", "__call__"):
            own.add(name)
            if inspect.isroutine(member := getattr(kind, name)) and not inspect.ismethoddescriptor(member):
                facts[f"{path}.{name}"] = _signature(member)
    if ("__init__" in members or issubclass(kind, tuple)) and kind.__name__ not in _NOT_CONSTRUCTED:
        facts[f"{path}()"] = _signature(kind)
    return facts


def _signature(function):
    facts = {"async" if inspect.iscoroutinefunction(function) else "sync"}
    parameters = {name: one for name, one in inspect.signature(function).parameters.items() if name != "self"}
    for index, (name, parameter) in enumerate(parameters.items()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            facts.add("*" if parameter.kind is parameter.VAR_POSITIONAL else "**")
            continue
        facts.add(name)
        if parameter.kind is not parameter.KEYWORD_ONLY:
            facts.add(f"{name} at {index}")
        if parameter.default is parameter.empty:
            facts.add(NEEDS + name)
        elif isinstance(parameter.default, str | int | float | None):
            facts.add(f"{name}={parameter.default!r}")
    return facts
