"""Rewrites a JSON schema in the keywords that llguidance can enforce."""

import re
from contextlib import suppress
from itertools import permutations
from typing import Any

from .tools.bare_strings import FORMATS, count
from .tools.schemas import Schema, SchemaError, Schemas, Steps, items_of

_HEX = "[0-9a-fA-F]"
_PYDANTICS_FORMATS = {  # JSON Schema does not define these, but pydantic holds a reply to them
    **{f"uuid{v}": f"{_HEX}{{8}}-{_HEX}{{4}}-{v}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}" for v in range(1, 9)},
    "base64": "([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?",
}
_UNENFORCEABLE = (
    *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems", "not", "if", "then", "else"),
    *("propertyNames", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
    *("$dynamicRef", "$dynamicAnchor", "$recursiveRef", "$recursiveAnchor"),
)
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_LARGEST_BOUND = 2**64
_MAX_LISTED_VALUES = 4  # which make 65 sets, in every order

# The keywords that hold further schemas: one or a list of them, or some by name.
HOLDING = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_HOLDING_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")

_PATTERN_PART = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]?|\(\?(?:<?[=!]|P=|[:>])|.", re.DOTALL)
_LOOKAROUNDS = ("(?=", "(?!", "(?<=", "(?<!")
_BEYOND_REGULAR = re.compile(r"\\[1-9k]|\(\?(P=|>)")


def enforceable(schema: Schema, steps: Steps, *, is_strict: bool) -> Schema:
    """An equivalent schema. Unless it `is_strict`, it also loses whatever no grammar can enforce."""
    schemas = Schemas(schema, steps)

    def rewritten(node: Any) -> Any:
        steps.take(1)  # a map's values are copied for each of its names, so nested maps multiply
        if isinstance(node, list):
            return [rewritten(item) for item in node]
        if not isinstance(node, dict):
            return node
        node = _with_listed_sets(_with_listed_names(_with_known_format(node), schemas), schemas)
        node = dict(node if is_strict else _loosened(node))
        for key, value in node.items():
            if key in HOLDING:
                node[key] = rewritten(value)
            elif key in _HOLDING_BY_NAME and isinstance(value, dict):
                node[key] = {name: rewritten(one) for name, one in value.items()}
        return node

    result: Schema = rewritten(schema)
    return result


def _with_known_format(node: Schema) -> Schema:
    """Any other `format` is an annotation."""
    name = str(node.get("format"))
    if name in FORMATS:
        return node
    implied = {"pattern": f"^{_PYDANTICS_FORMATS[name]}$"} if name in _PYDANTICS_FORMATS else {}
    return implied | _without(node, "format")


def _with_listed_names(node: Schema, schemas: Schemas) -> Schema:
    """A map's `propertyNames` as properties or as one pattern, where that says the same."""
    if "propertyNames" not in node:
        return node
    with suppress(SchemaError):
        names = [one for one in schemas.alternatives(node["propertyNames"]) if one["type"] == "string"]
        demands = [_without(_with_known_format(one), "type") for one in names]
        rest = _without(node, "propertyNames")
        if {} in demands:
            return rest
        if node.get("properties") or "patternProperties" in node:
            return node
        values = node.get("additionalProperties", True)
        closed = {**rest, "additionalProperties": False}
        if all(one.keys() == {"enum"} for one in demands):
            listed = [name for one in demands for name in one["enum"]]
            return {**closed, "properties": dict.fromkeys(listed, values)}
        if len(demands) == 1 and demands[0].keys() in ({"pattern"}, {"format"}):
            pattern = demands[0]["pattern"] if "pattern" in demands[0] else f"^({FORMATS[demands[0]['format']]})$"
            return {**closed, "patternProperties": {str(pattern): values}}
    return node


def _with_listed_sets(node: Schema, schemas: Schemas) -> Schema:
    """A set of a few possible values as a list of all such sets. One of more values at least gets a longest length."""
    if not node.get("uniqueItems") or node.get("maxItems") in (0, 1):
        return _without(node, "uniqueItems")
    if node.get("type") != "array" or not node.keys().isdisjoint(("prefixItems", "enum", "const")):
        return node
    with suppress(SchemaError):
        kinds = schemas.alternatives(node.get("items"))
        if all(one.keys() == {"type", "enum"} and one["type"] in ("string", "integer") for one in kinds):
            values = list(dict.fromkeys(value for one in kinds for value in one["enum"]))
            most = min(len(values), int(count(node, "maxItems") or len(values)))
            if len(values) > _MAX_LISTED_VALUES:
                return {**node, "maxItems": most}
            sizes = range(int(count(node, "minItems") or 0), most + 1)
            sets = [list(one) for size in sizes for one in permutations(values, size)]
            return {**_without(node, "uniqueItems", "items"), "enum": sets}
    return node


def _loosened(node: Schema) -> Schema:
    """A schema that allows all that this one does, and that llguidance takes."""
    node = _without(node, *_UNENFORCEABLE)
    for key in _BOUNDS:
        if isinstance(node.get(key), float | int) and abs(node[key]) > _LARGEST_BOUND:
            del node[key]
    if "oneOf" in node:  # no grammar can rule out that a value fits two
        union = {"anyOf": node.pop("oneOf")}
        node |= {"allOf": [*items_of(node, "allOf"), union]} if "anyOf" in node else union
    required = {name for name in items_of(node, "required") if isinstance(name, str)}
    if isinstance(listed := node.get("properties"), dict) and not required >= listed.keys():
        node = _without(node, "minProperties", "maxProperties")
    if isinstance(pattern := node.pop("pattern", None), str) and (regular := _regular(pattern)) is not None:
        node["pattern"] = regular
    matched = node.get("patternProperties")
    if isinstance(matched, dict) and any(_regular(pattern) != pattern for pattern in matched):
        node = _without(node, "patternProperties", "additionalProperties")
    return node


def _regular(pattern: str) -> str | None:
    """A pattern without its look-arounds and word boundaries, or None if that is not enough."""
    kept: list[str] = []
    depth = 0  # inside a look-around
    for part in _PATTERN_PART.findall(pattern):
        if _BEYOND_REGULAR.fullmatch(part):
            return None
        if depth or part in _LOOKAROUNDS:
            depth += part.startswith("(") - (part == ")")
        elif part not in (r"\b", r"\B"):
            kept.append("$" if part == r"\Z" else part)
    outline = "".join(part[0] if part[0] in "^$()|" else "x" for part in kept)
    has_inner_anchor = re.search(r"[x)$]\(*\^|\$\)*[x(^]", outline)
    return None if has_inner_anchor else "".join(kept)


def _without(node: Schema, *keys: str) -> Schema:
    return {key: value for key, value in node.items() if key not in keys}
