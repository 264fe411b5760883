"""Validation against a client library's own types, with no coercion and no field that they do not know."""

import json
from functools import cache

import pydantic

EXTENSIONS = {"reasoning", "reasoning_content"}
_adapter = cache(pydantic.TypeAdapter)  # building one for a large union takes a tenth of a second


def validated(kind, payload, extensions=EXTENSIONS):
    value = _adapter(kind).validate_json(json.dumps(payload), strict=True)
    assert set(_extra_fields(value)) <= extensions
    return value


def _extra_fields(value):
    if isinstance(value, pydantic.BaseModel):
        yield from value.model_extra or ()
        value = [getattr(value, name) for name in type(value).model_fields]
    if isinstance(value, list):
        for item in value:
            yield from _extra_fields(item)
