"""What a schema demands of a string, as a Lark terminal for text with no quotes or escapes."""

import re

from ..lark import either, quoted, regex
from .schemas import Schema, SchemaError

_DAY = "(0[1-9]|1[0-9]|2[0-8])"
_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)"
_DATE = f"([0-9]{{4}}-((0[1-9]|1[0-2])-{_DAY}|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)|{_LEAP_YEAR}-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_CLOCK})"
_HOURS = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_GROUP = "[0-9a-fA-F]{1,4}"
_SHORT_IPV6 = (f"({_GROUP}(:{_GROUP}){{0,{left}}})?::({_GROUP}(:{_GROUP}){{0,{5 - left}}})?" for left in range(6))
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_IN_URI = "([a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2})*"

FORMATS = {  # the usual spellings of each
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P(([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)({_HOURS})?|{_HOURS}|[0-9]+W)",
    "email": rf"[a-zA-Z0-9_%+'-]+(\.[a-zA-Z0-9_%+'-]+)*@{_LABEL}\.{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": "|".join([f"{_GROUP}(:{_GROUP}){{7}}", *_SHORT_IPV6]),
    "uri": f"[a-zA-Z][a-zA-Z0-9+.-]*:{_IN_URI}(#{_IN_URI})?",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}


def bare_string(schema: Schema) -> str:
    if "enum" in schema:
        return either(*map(quoted, schema["enum"]))
    demands = []
    if "minLength" in schema or "maxLength" in schema:
        demands.append(f"/(?s:.{{{count(schema, 'minLength') or 0},{count(schema, 'maxLength')}}})/")
    if isinstance(pattern := schema.get("pattern"), str):
        demands.append(_searched(pattern))
    if (name := str(schema.get("format"))) in FORMATS:
        demands.append(regex(FORMATS[name]))
    return f"({' & '.join(demands)})" if demands else "ANY"


def count(schema: Schema, keyword: str) -> int | str:
    """A keyword that counts something, or "" where the schema has none."""
    value = schema.get(keyword, "")
    if keyword in schema and not (isinstance(value, int | float) and 0 <= value == int(value)):
        raise SchemaError(f"has a {keyword} that is not a count")
    return int(value) if keyword in schema else ""


def _searched(pattern: str) -> str:
    """A schema's pattern may match anywhere in a string, unless it is anchored. A terminal matches all of it."""
    parts = re.findall(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|.", pattern, flags=re.S)
    ascii_only = {r"\d": "[0-9]", r"\w": "[0-9a-zA-Z_]"}  # as in JSON Schema's dialect
    inner = "".join(ascii_only.get(part, part) for part in parts if part not in ("^", "$"))
    return f"({'' if '^' in parts else 'ANY '}{regex(f'({inner})')}{'' if '$' in parts else ' ANY'})"
