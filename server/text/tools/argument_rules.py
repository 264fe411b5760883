"""Writes a tool's schema as a grammar for its arguments, in the syntax that the model uses for them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from ..lark import Lark, either, quoted, regex
from .bare_strings import bare_string, count
from .literal_reader import NUMBER
from .schemas import CONFLICT, Schema, SchemaError, Schemas, Signature, Steps, further_properties, items_of
from .syntax import JSON, KEY, Literals, Tags, as_json

_NOT_ENFORCED = (
    *("minProperties", "maxProperties", "patternProperties", "propertyNames", "dependentRequired", "dependentSchemas"),
    *("unevaluatedProperties", "uniqueItems", "contains", "additionalItems", "unevaluatedItems", "if", "not"),
)
_IN_KEY = r"""[^\s:=,"'<>(){}\[\]]"""
_PYTHON_STRING = r"""'([^'\\]|\\['"\\nrt])*'"""

Member = Callable[[str, str | None, Any], str]  # writes one, from its key in Lark, its name if fixed, and its schema


class _Listed(NamedTuple):
    rule: str
    is_required: bool


class ArgumentRules:
    """The rules for one tool. Listed properties come in the schema's order, as they do in llguidance's JSON.

    Raises `SchemaError` for what it cannot enforce, or where the tool is not strict, for what it cannot leave out.
    """

    def __init__(self, lark: Lark, schema: Schema, tool: Signature, steps: Steps, *, is_strict: bool) -> None:
        self._is_strict = is_strict
        self._lark = lark
        self._schema = schema
        self._tool = tool
        self._steps = steps
        self._schemas = Schemas(schema, steps)
        self._values: dict[str, str] = {}  # the rule for each schema of a nested value, since one can refer to itself
        self._unwritten: list[tuple[str, Any, str | None]] = []  # each with its rule, and its key

    def write(self, syntax: Literals | Tags) -> str:
        if syntax is JSON:
            return self._lark.json(self._schema)
        objects = self._alternatives(self._schema)
        if not objects:
            raise SchemaError("allows no arguments")
        if isinstance(syntax, Tags):
            return either(*(self._members(one, lambda *member: self._tagged(syntax, *member), "") for one in objects))
        written = either(*(self._object(one, syntax) for one in objects))
        while self._unwritten:
            name, schema, key = self._unwritten.pop()
            with _in_field(key):
                self._lark.define(name, either(*(self._nested(one, syntax) for one in self._alternatives(schema))))
        return written

    def _alternatives(self, schema: Any) -> list[Schema]:
        found = self._schemas.alternatives(schema)
        if self._is_strict and any(CONFLICT in one for one in found):
            raise SchemaError("combines parts that cannot be merged in this model's format")
        return [{key: one[key] for key in one if key != CONFLICT} if CONFLICT in one else one for one in found]

    def _refuse_unenforced(self, schema: Schema, *more: str) -> None:
        keyword = next((key for key in (*_NOT_ENFORCED, *more) if schema.get(key, False) is not False), None)
        if keyword and self._is_strict:
            raise SchemaError(f"has {keyword} where this model's format cannot be held to it")

    def _members(self, schema: Schema, member: Member, comma: str, *, is_sorted: bool = False) -> str:
        """An object's members, with a comma between any two that are there."""
        self._refuse_unenforced(schema, "enum")
        required = {name for name in items_of(schema, "required") if isinstance(name, str)}
        unlisted = dict.fromkeys(sorted(required), schema.get("additionalProperties", True))
        properties = schema.get("properties", {})
        properties = properties | {name: value for name, value in unlisted.items() if name not in properties}
        listed = []
        for name in sorted(properties, key=str.lower) if is_sorted else properties:
            if self._alternatives(properties[name]):
                with _in_field(name):
                    listed.append(_Listed(member(quoted(name), name, properties[name]), name in required))
            elif name in required:
                raise SchemaError(f"requires {name[:64]!r}, and allows it no value")
        more = ""
        if self._alternatives(further := further_properties(schema)):
            others = f" & ~{either(*map(quoted, properties))}" if properties else ""
            key = self._lark.terminal(regex(f"{_IN_KEY}+( {_IN_KEY}+)*") + others)
            more = self._lark.rule(member(key, None, further))
        return self._in_order(listed, more, quoted(comma) if comma else "")

    def _in_order(self, listed: Sequence[_Listed], more: str, comma: str) -> str:
        """Built from the end: `rest` is what may follow a member, and `first` what may come where none has yet."""
        rest = f"({comma} {more})*" if more else ""
        first = f"({more} {rest})?" if more else '""'
        for rule, is_required in reversed(listed):
            self._steps.take(50 + len(rule))
            first = self._lark.rule(f"{rule} {rest}" if is_required else f"{rule} {rest} | {first}")
            rest = self._lark.rule(f"({comma} {rule}){'' if is_required else '?'} {rest}")
        return first

    # Tags

    def _tagged(self, tags: Tags, key: str, name: str | None, schema: Any) -> str:
        lark = self._lark
        before, after = tags.key.split(KEY)
        if name is not None and (name != name.strip() or any(mark in name for mark in ("\n", "<", after[0]))):
            raise SchemaError(f"has the key {name[:64]!r}, which this model's format cannot spell")
        alternatives = self._alternatives(schema)
        others = [one for one in alternatives if one["type"] != "string"]
        values = []
        for one in alternatives:
            if one["type"] == "string":
                body = self._string(one, "" if tags.json_key or "enum" in one else self._lookalikes(tags, name))
                values.append(f"{lark.literal(after)} {lark.closed_by(body, tags.end)}")
        if others:
            after = (tags.json_key or tags.key).partition(KEY)[2]
            value = self._json(others, with_python_words=tags.python_words)
            values.append(f"{lark.literal(after)} {value} {lark.literal(tags.end)}")
        return lark.rule(f"{lark.literal(before)} {key} {either(*values)}")

    def _lookalikes(self, tags: Tags, name: str | None) -> str:
        """The strings that would be read as one of a parameter's other types."""
        types = (self._tool.further if name is None else self._tool.parameters.get(name, self._tool.further)).types
        whole = [word for word, kind in tags.words.items() if kind in types]
        whole += [NUMBER] if types & {"integer", "number"} else []
        patterns = [rf"({'|'.join(whole)})([\n<](?s:.*))?"] if whole else []
        patterns += [rf"\{first}(?s:.*)" for first, kind in (("[", "array"), ("{", "object")) if kind in types]
        return "|".join(patterns)

    def _string(self, schema: Schema, but: str = "") -> str:
        self._refuse_unenforced(schema)
        body = bare_string(schema) + (f" & ~{regex(but)}" if but else "")
        self._steps.take(len(body))
        return body if body == "ANY" else self._lark.terminal(body)

    def _json(self, alternatives: list[Schema], *, with_python_words: bool) -> str:
        options = [self._lark.json(self._schemas.standalone({"anyOf": alternatives}))]
        for one in alternatives if with_python_words else ():
            if one["type"] in ("boolean", "null"):
                values = one.get("enum", [True, False] if one["type"] == "boolean" else [None])
                options += [quoted(repr(value)) for value in values]
        return either(*options)

    # Literals

    def _object(self, schema: Schema, syntax: Literals) -> str:
        def member(key: str, name: str | None, schema: Any) -> str:
            if name is not None and not all(character.isalnum() or character in "_-.$" for character in name or " "):
                quote = self._lark.literal(syntax.raw_quote)
                key = f"{quote} {key} {quote}" if quote else quoted(as_json(name))
            return f"{key} {quoted(syntax.assign)} {self._value(schema, syntax, name)}"

        # Gemma's template sorts keys, so the model would pass over optional ones in any other order.
        members = self._members(schema, member, syntax.comma, is_sorted=bool(syntax.raw_quote))
        return f"{quoted(syntax.open)} {members} {quoted(syntax.close)}"

    def _value(self, schema: Any, syntax: Literals, key: str | None = None) -> str:
        if syntax.raw_quote:
            self._steps.take(len(text := as_json(schema)) // 8)
            if text not in self._values:
                self._values[text] = self._lark.new_name()
                self._unwritten.append((self._values[text], schema, key))
            return self._values[text]
        # JSON will do for Python, whose templates write nested values in it.
        alternatives = self._alternatives(schema)
        strings = [one for one in alternatives if one["type"] == "string"]
        options = [quoted(repr(value)) for one in strings for value in one.get("enum", ())]
        options += [regex(_PYTHON_STRING)] if any(bare_string(one) == "ANY" for one in strings) else []
        return self._lark.rule(either(self._json(alternatives, with_python_words=True), *options))

    def _nested(self, schema: Schema, syntax: Literals) -> str:
        """One alternative of a value, in a syntax that has its own quotes at every depth."""
        lark = self._lark
        if schema["type"] == "string":
            return f"{lark.literal(syntax.raw_quote)} {lark.closed_by(self._string(schema), syntax.raw_quote)}"
        if schema["type"] not in ("array", "object"):
            return self._json([schema], with_python_words=False)
        if "enum" in schema:
            return either(*(self._nested(_only(value), syntax) for value in schema["enum"]))
        return self._object(schema, syntax) if schema["type"] == "object" else self._array(schema, syntax)

    def _array(self, schema: Schema, syntax: Literals) -> str:
        self._refuse_unenforced(schema)
        comma = quoted(syntax.comma)
        least = int(count(schema, "minItems") or 0)
        most = None if (given := count(schema, "maxItems")) == "" else int(given)
        further = schema.get("items", True)
        leading = items_of(schema, "prefixItems") or [further]  # so that each further item follows a comma
        leading = leading[: next((at for at, one in enumerate(leading) if not self._alternatives(one)), None)]
        if len(leading) < len(items_of(schema, "prefixItems")) or not self._alternatives(further):
            most = len(leading) if most is None else min(most, len(leading))
        if most is not None and most < least:
            raise SchemaError("has an array that can have no length")
        items = ""
        if most is None or most > len(leading):
            times = f"{{{max(least - len(leading), 0)},{'' if most is None else most - len(leading)}}}"
            items = f"({comma} {self._value(further, syntax)}){times}"
        for index, item in reversed(list(enumerate(leading[:most]))):
            body = f"{comma if index else ''} {self._value(item, syntax)} {items}"
            items = self._lark.rule(body) + ("" if index < least else "?")
        return f'"[" {items} "]"'


@contextmanager
def _in_field(name: str | None) -> Iterator[None]:
    try:
        yield
    except SchemaError as error:
        raise SchemaError(f"{error}, in the field {name[:64]!r}") if name else error from None


def _only(value: Any) -> Schema:
    """The schema of just this array or object."""
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
    properties = {key: {"const": item} for key, item in value.items()}
    return {"type": "object", "properties": properties, "required": list(value), "additionalProperties": False}
