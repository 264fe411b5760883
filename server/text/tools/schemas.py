"""Reads a tool's JSON schema, for the formats in which llguidance cannot: those whose arguments are not JSON."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple
from urllib.parse import unquote

from ....backends.machine.threads import check_interrupt
from .formats import Tool

Schema = dict[str, Any]

MAX_STEPS = 1_000_000  # references and unions multiply, so the work on one request's schemas is counted
MAX_NESTING = 64

TYPES = ("string", "number", "boolean", "null", "array", "object")
CONFLICT = "allOf"  # stays in an alternative whose parts could not be merged
_TYPE_OF = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
_LISTING = {"type": list, "enum": list, "required": list, "properties": dict}
_COMBINING = ("$ref", "allOf", "anyOf", "oneOf")
_NOTES = ("title", "description", "default", "examples", "$defs", "definitions", "$schema", "$id", "discriminator")


class SchemaError(ValueError):
    """The message completes "the schema ..."."""


class Steps:
    def __init__(self) -> None:
        self._left = MAX_STEPS

    def take(self, count: int) -> None:
        check_interrupt()
        self._left -= count
        if self._left < 0:
            raise SchemaError("has too many combinations")


class Schemas:
    """The schemas inside one root, which references lead into."""

    def __init__(self, root: Schema, steps: Steps) -> None:
        self._root = root
        self._steps = steps

    def alternatives(self, schema: Any) -> list[Schema]:
        """A schema as a union of plain ones. Each has one `type`, perhaps an `enum`, and no reference or union."""
        found = []
        for flat in self._flattened(schema, 0):
            types = flat.get("type", TYPES)
            self._steps.take(len(flat) + len(flat.get("enum", ())))
            if "enum" not in flat:
                found += [{**flat, "type": name} for name in types]
                continue
            by_type: dict[str, list[Any]] = {}
            for value in flat["enum"]:
                by_type.setdefault(type_of(value), []).append(value)
            found += [{**flat, "type": name, "enum": by_type[name]} for name in by_type if allows(types, name)]
        return found

    def standalone(self, schema: Any) -> Schema:
        """A schema with copies of just what it refers to, so that it needs no root."""
        names: dict[str, str] = {}

        def copied(node: Any) -> Any:
            self._steps.take(1)
            if isinstance(node, list):
                return [copied(item) for item in node]
            if not isinstance(node, dict):
                return node
            copy: Schema = {}
            for key, value in node.items():
                if key in ("properties", "patternProperties") and isinstance(value, dict):  # whose keys are any names
                    copy[key] = {name: copied(one) for name, one in value.items()}
                elif key not in _NOTES:
                    copy[key] = value if key in ("enum", "const") else copied(value)
            if isinstance(reference := node.get("$ref"), str):
                copy["$ref"] = f"#/$defs/{names.setdefault(reference, f'd{len(names)}')}"
            return copy

        result: Schema = {"allOf": [copied(schema)], "$defs": {}}
        while len(result["$defs"]) < len(names):
            for reference, name in list(names.items())[len(result["$defs"]) :]:
                result["$defs"][name] = copied(self._target(reference))
        return result

    def _flattened(self, schema: Any, depth: int) -> list[Schema]:
        if not isinstance(schema, dict):
            return [] if schema is False else [{}]
        if depth > MAX_NESTING:
            raise SchemaError(f"nests references and unions more than {MAX_NESTING} deep")
        self._steps.take(1 + len(schema))
        unions = [[part] for part in items_of(schema, "allOf")]
        unions += filter(None, (items_of(schema, "anyOf"), items_of(schema, "oneOf")))
        if isinstance(reference := schema.get("$ref"), str):
            unions.append([self._target(reference)])
        found = [_own_part(schema)]
        for union in unions:
            options = [option for part in union for option in self._flattened(part, depth + 1)]
            found = [self._both(one, other) for one in found for other in options]
        return [*found, {"type": ["null"]}] if schema.get("nullable") is True else found

    def _both(self, one: Schema, other: Schema) -> Schema:
        """The schema of what two allow alike."""
        both = one | other
        self._steps.take(1 + len(both))
        for key in one.keys() & other.keys():
            a, b = one[key], other[key]
            self._steps.take(len(a) * len(b) if key == "enum" else len(a) + len(b) if key in _LISTING else 1)
            if key == "type":
                both[key] = [name for name in dict.fromkeys(a + b) if allows(a, name) and allows(b, name)]
            elif key == "enum":
                both[key] = [value for value in a if value in b]
            elif key == "required":
                both[key] = a + b
            elif key == "properties":
                both[key] = a | b | {name: {"allOf": [a[name], b[name]]} for name in a if name in b}
            elif key.startswith(("min", "max")) and isinstance(a, int | float) and isinstance(b, int | float):
                both[key] = max(a, b) if key.startswith("min") else min(a, b)
            elif a != b:
                both[CONFLICT] = True
        for part in (one, other):
            if "additionalProperties" in part and len(part.get("properties", ())) < len(both.get("properties", ())):
                both[CONFLICT] = True
        return both

    def _target(self, reference: str) -> Any:
        node: Any = self._root
        document, *path = unquote(reference).split("/")
        with suppress(LookupError, ValueError, TypeError):
            for step in path:
                node = node[int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")]
            if document == "#":
                return node
        raise SchemaError(f"refers to {reference[:128]!r}, which it does not hold")


def _own_part(schema: Schema) -> Schema:
    """What a schema demands by itself, with `type` and `enum` as lists. Keywords of the wrong shape are left out."""
    own = {key: value for key, value in schema.items() if key not in _COMBINING and key not in _NOTES}
    if "const" in own:
        own["enum"] = [own.pop("const")]
    named = [own["type"]] if isinstance(own.get("type"), str) else items_of(own, "type")
    own["type"] = [name for name in (*TYPES, "integer") if name in named] or None
    return {key: value for key, value in own.items() if isinstance(value, _LISTING.get(key, object))}


def items_of(schema: Schema, key: str) -> list[Any]:
    return value if isinstance(value := schema.get(key), list) else []


def type_of(value: Any) -> str:
    return _TYPE_OF.get(type(value), "null")


def allows(types: Iterable[str], name: str) -> bool:
    return name in types or (name == "integer" and "number" in types)


def further_properties(schema: Schema) -> Any:
    """The schema of the keys that an object does not list. Unless it says so, one that lists any has no more."""
    return schema.get("additionalProperties", "patternProperties" in schema or not schema.get("properties"))


class Parameter(NamedTuple):
    types: frozenset[str]
    strings: frozenset[str] = frozenset()  # an enum's, where other types are allowed as well


_ANYTHING = Parameter(frozenset(TYPES))


class Signature(NamedTuple):
    """All that reading a call needs of its tool. A running request keeps this, and not the schema."""

    name: str
    parameters: dict[str, Parameter]
    further: Parameter  # any that is not listed; it has no types where none is expected
    is_enforced: bool

    @staticmethod
    def unknown(name: str) -> "Signature":
        return Signature(name, {}, _ANYTHING, is_enforced=False)

    @staticmethod
    def of(tool: Tool, steps: Steps, *, is_enforced: bool) -> "Signature":
        """Where the schema cannot be read, values are taken for what they look like."""
        schemas = Schemas(tool.parameters or {}, steps)
        listed: dict[str, list[Any]] = {}
        further = []
        with suppress(SchemaError):
            for plain in schemas.alternatives({**(tool.parameters or {}), "type": "object"}):
                steps.take(len(plain.get("properties", ())))
                further.append(further_properties(plain))
                for key, schema in plain.get("properties", {}).items():
                    listed.setdefault(key, []).append(schema)
        parameters = {key: _parameter(schemas, options) for key, options in listed.items()}
        return Signature(tool.name, parameters, _parameter(schemas, further), is_enforced)


def _parameter(schemas: Schemas, options: list[Any]) -> Parameter:
    only = options[0] if len(options) == 1 and isinstance(options[0], dict) else {}
    if only.get("type") in (*TYPES, "integer") and "nullable" not in only:  # whatever else it says only narrows that
        return _of_types(frozenset([only["type"]]))
    try:
        alternatives = schemas.alternatives({"anyOf": options})
    except SchemaError:
        return _ANYTHING
    plain = _of_types(frozenset(one["type"] for one in alternatives))
    strings = [value for one in alternatives if one["type"] == "string" for value in one.get("enum", ())]
    # Only a short string can be taken for a word or a number.
    short = frozenset(string for string in strings if len(string) <= 32)
    return plain._replace(strings=short) if short and len(plain.types) > 1 else plain


@cache
def _of_types(types: frozenset[str]) -> Parameter:
    return Parameter(types)  # one for all the parameters that are alike
