"""The fields that ask for structured output."""

from typing import Any, Literal

import msgspec

from ....sampling import InvalidParameterError
from ...text.grammars import ANY_OBJECT, OutputFormat
from ...text.json_reader import JsonError, JsonReader
from .types import Choices, GrammarText, Object, Pattern


class JsonSchema(msgspec.Struct):
    schema: Object | None = None
    strict: bool | None = None


class ResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None  # as chat has it
    schema: Object | None = None  # as the other APIs have it
    strict: bool | None = None

    def to_format(self, field: str, *, is_always_strict: bool = False) -> OutputFormat | None:
        given = self.json_schema or self
        schema = given.schema
        if self.type == "json_schema" and schema is None:
            raise InvalidParameterError(field, f"{field} of type json_schema needs a schema")
        if self.type == "text":
            return None
        is_strict = is_always_strict or bool(given.strict)
        return OutputFormat("json", ANY_OBJECT if schema is None else schema, field, is_strict=is_strict)


class StructuredOutputs(msgspec.Struct, forbid_unknown_fields=True):
    json: Object | GrammarText | None = None
    json_object: bool | None = None
    regex: Pattern | None = None
    choice: Choices | None = None
    grammar: GrammarText | None = None

    def to_formats(self, field: str, *, is_strict: bool = True) -> list[OutputFormat]:
        formats = [OutputFormat("json", ANY_OBJECT, field)] if self.json_object else []
        if self.json is not None:
            formats.append(OutputFormat("json", _schema(self.json, field), field, is_strict=is_strict))
        if self.regex is not None:
            formats.append(OutputFormat("regex", self.regex, field))
        if self.choice is not None:
            formats.append(OutputFormat.choice(self.choice, field))
        if self.grammar is not None:
            formats.append(OutputFormat("lark", self.grammar, field))
        return formats


def only_one(formats: list[OutputFormat]) -> OutputFormat | None:
    if len(formats) > 1:
        raise InvalidParameterError(formats[1].field, "a request takes only one kind of structured output")
    return formats[0] if formats else None


def _schema(schema: dict[str, Any] | str, field: str) -> dict[str, Any]:
    try:
        decoded = JsonReader().read(schema.encode()) if isinstance(schema, str) else schema
    except JsonError as error:
        raise InvalidParameterError(field, f"{field} does not hold a JSON schema: it {error}") from None
    if not isinstance(decoded, dict):
        raise InvalidParameterError(field, f"{field} does not hold a JSON schema: it is not an object")
    return decoded
