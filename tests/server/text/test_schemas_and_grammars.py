"""Schemas as pydantic writes them, and grammars as llama.cpp takes them."""

import enum
import itertools
import json
import re
from pathlib import Path
from typing import Annotated, Literal
from uuid import UUID

import pydantic
import pytest

from slotserve.sampling import InvalidParameterError
from slotserve.server.text.grammars import OutputFormat
from slotserve.server.text.tools.formats import Tool
from tests.support.http import CHAT, COMPLETIONS, HI, serving
from tests.support.replies import Family
from tests.support.templates import TEMPLATES

AN_ID = "123e4567-e89b-42d3-a456-426614174000"


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


def of_type(kind):
    return pydantic.create_model("Arguments", x=(kind, ...)).model_json_schema()


def holding(schema):
    return {"type": "object", "properties": {"x": schema}, "required": ["x"]}


def matching(pattern):
    return holding({"type": "string", "pattern": pattern})


EXACT = [  # a schema, a value that fits it, and one that does not
    (of_type(Path), "a/b", None),
    (of_type(bytes), "ab", None),
    (of_type(pydantic.SecretStr), "ab", None),
    (of_type(pydantic.UUID4), AN_ID, AN_ID.replace("-4", "-1")),
    (of_type(pydantic.Base64Str), "aGk=", "aGk"),
    (of_type(dict[Colour, int]), {"blue": 1}, {"green": 1}),
    (of_type(set[Colour]), ["blue", "red"], ["red", "red"]),
    (of_type(pydantic.conset(int, max_length=1)), [1], [1, 2]),
    (holding({"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": False}), {}, {"a": 1}),
    (holding({"properties": {"format": {"const": {"format": "a"}}}}), {"format": {"format": "a"}}, {"format": {}}),
]
LOOSE = [
    (of_type(set[int]), [1, 2], ["a"]),
    (of_type(set[Literal[1, 2, 3, 4, 5]]), [5, 4, 3, 2, 1], [1] * 6),
    (matching(r"^(?=.*(\d))(?!x)[a-z0-9]{3}$"), "ab1", "ab12"),
    (matching(r"^\bab\Z"), "ab", "abc"),
    (matching(r"(a)\1"), "aa", None),
    (matching(r"(^a|b$)c"), "ac", None),
    (matching(r"(^|/)a"), "/a", None),
    (holding({"type": "integer", "not": {"const": 3}, "if": {}, "then": {}}), 1, 1.5),
    (holding({"type": "number", "minimum": 0, "maximum": 1e308}), 1, -1),
    (holding({"type": "object", "properties": {"a": {"type": "null"}, "b": {}}, "minProperties": 1}), {"a": None}, 1),
    (of_type(Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]), {"kind": "dog"}, {"kind": "cow"}),
]


@pytest.fixture(scope="module", params=["hermes", "qwen_xml", "gemma"])
def family(request, tmp_path_factory):
    return Family(tmp_path_factory.mktemp("family"), TEMPLATES[request.param])


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    return Family(tmp_path_factory.mktemp("thinker"), TEMPLATES["hermes"] + "{# <think></think> #}")


def test_a_forced_call_is_held_to_all_that_can_be_enforced(family):
    for cases, strict in ((EXACT, True), (LOOSE, False)):
        for schema, good, bad in cases:
            tools = [Tool("f", parameters=schema, strict=strict)]
            grammar = family.grammar(tools, required=True)
            assert family.accepts(grammar, family.written([("f", {"x": good})], tools)), schema
            assert bad is None or not family.accepts(grammar, family.written([("f", {"x": bad})], tools)), schema


def test_a_format_is_held_to_all_that_can_be_enforced(thinker):
    by_id = (of_type(dict[UUID, int]), {AN_ID: 1}, {"a": 1})
    for cases, strict in (([*EXACT, by_id], True), (LOOSE, False)):
        for schema, good, bad in cases:
            grammar = thinker.grammar(output=OutputFormat("json", schema, "format", is_strict=strict))
            assert thinker.accepts(grammar, json.dumps({"x": good})), schema
            assert not thinker.accepts(grammar, json.dumps({"x": bad}))


def test_a_strict_tool_is_refused_in_every_format(family):
    with pytest.raises(ValueError, match="uniqueItems"):
        family.grammar([Tool("f", parameters=of_type(set[int]), strict=True)])


def test_nested_maps_cannot_multiply_without_bound(thinker):
    schema = {}
    for _ in range(12):
        schema = {"propertyNames": {"enum": list("abcdefgh")}, "additionalProperties": schema}
    with pytest.raises(InvalidParameterError, match="too many combinations"):
        thinker.grammar(output=OutputFormat("json", schema, "format"))


@pytest.mark.parametrize(
    ("gbnf", "pattern"),
    [
        ('root ::= word "ab"\nword ::= [a-b]+', "[ab]+ab"),
        ("# a comment\r\nroot ::= start # ::=\r\nstart ::=\n  \"a\"\n  | 'b' . |", "a|b[ab\n-]|"),
        (r'root ::= ("\x61"{ 1, 2 })? [^\u0061\n]{2,} | "\n" [-a] [b-]', "(a{1,2})?[b-]{2,}|\n[-a][b-]"),
        ('root ::= aB a-b ( | "-")\naB ::= "a"\na-b ::= "b"*', "ab*-?"),
        ('root ::= "a" root "b" | gap\ngap ::= "-"?', "-?|a-?b|aabb"),
    ],
)
def test_gbnf_allows_just_what_it_says(thinker, gbnf, pattern):
    grammar = thinker.grammar(output=OutputFormat("lark", gbnf, "grammar"))
    for text in ("".join(one) for size in range(5) for one in itertools.product("ab-\n", repeat=size)):
        expected = re.fullmatch(pattern, text) is not None
        assert thinker.accepts(grammar, text) == expected, text
        assert not expected or thinker.accepts(grammar, f"<think>Hm</think>{text}"), text


async def test_grammars_and_refusals_over_http(plain_model):
    class Inner(pydantic.BaseModel):
        tags: set[str]

    schema = of_type(list[Inner])
    async with serving(plain_model) as api:
        for fields in (
            {"grammar": 'root ::= "é" [0-9]'},
            {"guided_grammar": 'start: "é" /[0-9]/'},
            {"structured_outputs": {"grammar": 'root ::= "\\u00e9" [0-9]'}, "grammar": ""},
        ):
            assert re.fullmatch("é[0-9]", (await api.post(COMPLETIONS, prompt="a", **fields))["choices"][0]["text"])
        reply = await api.post(CHAT, messages=HI, json_schema={"enum": [[1]], "uniqueItems": True})
        assert reply["choices"][0]["message"]["content"] == "[1]"

        for grammar, problem in (
            ("root ::= a", "no rule 'a'"),
            ('root ::= ("a"', "stray '('"),
            ('root ::= "a"\n"b', "line 2"),
            ("start: (", "cannot be enforced"),
            ("x" * 300_000, "limit of 262144"),
        ):
            error = await api.error(CHAT, messages=HI, grammar=grammar)
            assert (error["param"], problem in error["message"]) == ("grammar", True), error

        def asking(strict):
            return {"type": "json_schema", "json_schema": {"schema": schema, "strict": strict}}

        await api.post(CHAT, messages=HI, max_tokens=1, response_format=asking(None))
        error = await api.error(CHAT, messages=HI, response_format=asking(True))
        assert "the field 'x.tags'" in error["message"]
        tools = [{"function": {"name": "f"}}, {"function": {"name": "g", "parameters": schema, "strict": True}}]
        error = await api.error(CHAT, messages=HI, tools=tools, max_tokens=1)
        assert error["message"] == (
            """tools cannot be enforced: in the tool 'g', the field 'x.tags': Unimplemented keys: ["uniqueItems"]"""
        )
