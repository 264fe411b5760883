"""Every format, on random calls: written by a template, read back, and held to the grammar."""

import json
import random
from contextlib import suppress

import jsonschema
import numpy as np
import pytest

from slotserve.sampling import InvalidParameterError
from slotserve.server.service.request import merged
from slotserve.server.text.grammars import ToolUse
from slotserve.server.text.reasoning import Reasoning
from slotserve.server.text.reply_parser import ReplyParser
from slotserve.server.text.tools import formats
from slotserve.server.text.tools.formats import Tool
from slotserve.server.text.tools.syntax import Tags
from tests.support.http import strict_json
from tests.support.replies import HI, Family, calls_in
from tests.support.templates import TEMPLATES

TREE = {"type": "object", "properties": {"leaves": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2}}}
PROPERTIES = {  # in alphabetical order, which Gemma's template insists on
    "any": {},
    "code": {"type": "string", "pattern": "^[a-c]{2}-\\d$"},
    "count": {"type": "integer", "minimum": -5, "maximum": 500},
    "day": {"type": "string", "format": "date"},
    "either": {"type": ["integer", "string"], "maxLength": 4},
    "flag": {"type": "boolean"},
    "map": {"type": "object", "additionalProperties": {"type": "boolean"}},
    "mode": {"enum": ["1", "null", "fast", 2]},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "pair": {"type": "array", "prefixItems": [{"type": "string"}, {"type": "number"}], "items": False, "minItems": 2},
    "path": {"$ref": "#/$defs/path"},
    "text": {"type": "string"},
    "tree": {"$ref": "#/$defs/tree"},
}
SCHEMA = {
    "type": "object",
    "properties": PROPERTIES,
    "required": ["text"],
    "additionalProperties": False,
    "$defs": {"path": {"type": "string", "minLength": 1}, "tree": {**TREE, "additionalProperties": False}},
}
TOOLS = [Tool("edit", parameters=SCHEMA), Tool("edit.all"), Tool("ns:edit-2", parameters={"type": "object"})]
BITS = [
    " ",
    "\n",
    "\t",
    "\r",
    '"',
    "'",
    "\\",
    "\\n",
    "é",
    "😀",
    "a",
    "3.10",
    "NaN",
    "{",
    "}",
    "[",
    "]",
    ",",
    ":",
    ")",
    "<",
]
MARKUP = ["<parameter=text>", "<tool_call>", "</tool_call>", "</function>", "<think>", "[ARGS]", "<|end|>", "<arg_key>"]
ONE_CALL = ("llama", "glm", "harmony")
# Formats that differ from another only in their words are tried with one kind of vocabulary.
AS_TEXT = ("hermes", "mistral", "kimi", "harmony", "gemma", "glm_45", "deepseek_v32")
EVERY = [*((name, "special") for name in TEMPLATES), *((name, None) for name in AS_TEXT), ("qwen_xml", "added")]


@pytest.fixture(scope="module", params=EVERY, ids=lambda param: f"{param[0]}-{param[1]}")
def family(request, tmp_path_factory):
    name, tokens = request.param
    family = Family(tmp_path_factory.mktemp(name), TEMPLATES[name], tokens)
    family.name, family.required = name, family.grammar(TOOLS, required=True)
    return family


def random_calls(rng, family):
    def text():
        return "".join(rng.choices(BITS * 2 + MARKUP, k=rng.randrange(6)))

    def tree(depth=2):
        return {"leaves": [tree(depth - 1) for _ in range(rng.randrange(3))]} if depth else {}

    values = {
        "any": lambda: rng.choice([None, True, 1.5, "word", [text(), None], {"k": [text()]}]),
        "code": lambda: rng.choice(["ab-1", "cc-0"]),
        "count": lambda: rng.randint(-5, 500),
        "day": lambda: rng.choice(["2024-02-29", "1999-12-31"]),
        "either": lambda: rng.choice([12, "007", "3.1x", " 1", ""]),
        "flag": lambda: rng.random() < 0.5,
        "map": lambda: rng.choice([{}, {"a b": True, "c": False}]),
        "mode": lambda: rng.choice(PROPERTIES["mode"]["enum"]),
        "note": lambda: rng.choice([None, "3.10", "2920", "NaN", "true", "null and void", text()]),
        "pair": lambda: [text(), rng.choice([-0.5, 3, 1250.25])],
        "path": lambda: rng.choice(["12", "[]", " /a b "]),
        "text": text,
        "tree": tree,
    }

    def call():
        arguments = {key: value() for key, value in values.items() if key == "text" or rng.random() < 0.3}
        return rng.choice([("edit", arguments)] * 4 + [("edit.all", {}), ("ns:edit-2", {"k": [1], "word": "a b"})])

    return [call() for _ in range(1 if family.name in ONE_CALL else rng.randint(1, 3))]


def decoded(pieces):
    return [(name, strict_json(arguments)) for name, arguments in calls_in(pieces)]


def test_the_template_tells_the_format(family):
    assert family.format.calls is getattr(formats, family.name.upper())


def test_random_calls_are_read_back_under_any_split_and_the_grammar_allows_them(family):
    rng = random.Random(family.name)
    signatures = ToolUse(tools=TOOLS).signatures
    for _ in range(6):
        calls = random_calls(rng, family)
        tokens = family.written(calls, TOOLS)
        text = family.text.tokenizer.inner.decode(tokens, skip_special_tokens=False)
        reply = family.read(tokens, TOOLS, required=rng.random() < 0.3)
        assert (decoded(reply.pieces), reply.finish_reason) == (calls, "tool_calls"), text
        assert {piece.kind for piece in reply.pieces} == {"call", "arguments"}, text
        assert family.accepts(family.required, tokens), text

        parser = ReplyParser(family.format._replace(tokens=()), Reasoning.POSSIBLE, signatures)
        cuts = sorted(rng.choices(range(len(text)), k=rng.choice([0, 3, 30])))
        pieces = [
            piece
            for start, end in zip([0, *cuts], [*cuts, None], strict=True)
            for piece in parser.push(text[start:end])
        ]
        assert decoded(merged(pieces + parser.finish(is_cut=False))) == calls, text


def test_whatever_the_grammar_allows_is_read_as_calls_that_fit_the_schema(family):
    rng = np.random.default_rng(0)
    grammar = family.grammar(TOOLS, required=True, only="edit")
    size = family.vocabulary.vocab_size
    weights = np.full(size, 0.02)
    weights[family.spelled("abc019-[]{},:'nul<")] = 0.3
    weights[[*family.spelled('"\n'), *range(256, size)]] = 3
    finished = 0
    for _ in range(4):
        matcher, tokens = grammar.deep_copy(), []
        while not matcher.is_accepting() and len(tokens) < 1500:
            allowed = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")[:size]
            assert not matcher.get_error()
            drawn = [int(rng.choice(size, p=allowed * weights / (allowed @ weights)))]
            if allowed.sum() > 100 and rng.random() < 0.3:  # in free text, which only luck would end
                syntax = family.format.calls.call.arguments
                ending = family.ids(syntax.end if isinstance(syntax, Tags) else syntax.raw_quote or '"')
                ending = (
                    family.ids("<|end|><|start|>assistant")
                    if family.name == "harmony" and rng.random() < 0.5
                    else ending
                )
                drawn = ending if matcher.deep_copy().try_consume_tokens(ending) == len(ending) else drawn
            assert matcher.consume_tokens(drawn)
            tokens += drawn
        if matcher.is_accepting():
            finished += 1
            reply = family.read(tokens, TOOLS, required=True)
            assert reply.finish_reason == "tool_calls", reply.text
            ((_, arguments),) = decoded(reply.pieces)
            jsonschema.validate(arguments, SCHEMA, format_checker=jsonschema.FormatChecker())
    assert finished >= 2


def test_the_grammar_refuses_what_the_schema_does(family):
    for wrong in (
        {"count": 501},
        {"code": "ab-12"},
        {"day": "2023-13-01"},
        {"either": "12345x"},
        {"path": ""},
        {"z": 1},
    ):
        assert not family.accepts(family.required, family.written([("edit", {**wrong, "text": ""})], TOOLS)), wrong
    assert not family.accepts(family.required, family.written([("edit", {})], TOOLS))


def test_a_strict_tool_leaves_text_free_and_holds_a_call(family):
    grammar = family.grammar([Tool("edit", parameters=SCHEMA, strict=True), Tool("other")])
    said = "<|channel|>final<|message|>Yes <b>" if family.name == "harmony" else "Yes <b>"
    before = [] if family.name in ONE_CALL else family.ids("Wait.\n")
    assert family.accepts(grammar, said)
    assert family.accepts(grammar, before + family.written([("edit", {"text": "a"})], TOOLS))
    assert family.accepts(grammar, before + family.written([("other", {"k": 1, "word": "a"})], TOOLS))
    if family.name != "glm":  # whose template begins the turn with the name, which free text may too
        assert not family.accepts(grammar, before + family.written([("edit", {"count": 1})], TOOLS))


def test_a_reply_cut_anywhere_has_no_wrong_arguments_and_can_be_sent_back(family):
    calls = [("edit", {"count": 120, "note": "null or", "pair": ["a", 1.5], "text": "x\n<y"}), ("edit.all", {})]
    calls = calls[:1] if family.name in ONE_CALL else calls
    tokens = family.written(calls, TOOLS)
    whole = calls_in(family.read(tokens, TOOLS).pieces)
    assert len(whole) == len(calls)
    for length in random.Random(0).sample(range(len(tokens)), 16):
        reply = family.read(tokens[:length], TOOLS, finish="length", required=True)
        if reply.text.endswith("\N{REPLACEMENT CHARACTER}"):
            continue
        assert reply.finish_reason == "length"
        assert not [piece for piece in reply.pieces if piece.kind == "text" and piece.text.strip(" \nto")], reply
        sent = calls_in(reply.pieces)
        for (name, arguments), (whole_name, whole_arguments) in zip(sent, whole, strict=False):
            assert (name, arguments) == (whole_name, whole_arguments[: len(arguments)])
        listed = [{"id": "c", "type": "function", "function": {"name": name, "arguments": text}} for name, text in sent]
        results = [{"role": "tool", "tool_call_id": "c", "content": "failed"}] * len(sent)
        turn = {"role": "assistant", "content": "", **({"tool_calls": listed} if listed else {})}
        assert family.prompt([HI, turn, *results, HI], TOOLS).text.count("failed") == len(sent)


def test_arguments_stream_as_they_are_written(family):
    for arguments in ({"text": "Dear Ada, MORE"}, {"note": "Dear Ada, MORE"}, {"pair": ["Dear Ada, MORE", 1]}):
        text = family.text.tokenizer.inner.decode(
            family.written([("edit", arguments)], TOOLS), skip_special_tokens=False
        )
        parser = ReplyParser(family.format._replace(tokens=()), Reasoning.POSSIBLE, ToolUse(tools=TOOLS).signatures)
        assert calls_in(parser.push(text.partition("MORE")[0]))[0][1].endswith('"Dear Ada, ')


def test_jumbled_markup_is_read_alike_however_it_is_cut_and_whole_calls_are_json(family):
    rng = random.Random(family.name)
    signatures = ToolUse(tools=TOOLS).signatures
    for _ in range(8):
        text = family.format.calls.write(random_calls(rng, family))
        for _ in range(rng.randint(1, 2)):
            at, source, length = rng.randrange(len(text)), rng.randrange(len(text)), rng.choice([1, 2, 13])
            text = rng.choice([text[:at] + text[at + length :], text[:at] + text[source:][:length] + text[at:]]) or " "
        is_cut, results = rng.random() < 0.3, []
        for chunks in ([text], text):
            parser = ReplyParser(family.format._replace(tokens=()), Reasoning.POSSIBLE, signatures)
            pieces = [piece for chunk in chunks for piece in parser.push(chunk)] + parser.finish(is_cut=is_cut)
            results.append([piece[:2] for piece in merged(pieces)])
        assert results[0] == results[1], text
        whole = 0
        for _, arguments in calls_in(pieces):
            with suppress(json.JSONDecodeError):
                whole += isinstance(strict_json(arguments), dict)
        assert parser.made_calls == (0 < whole == len(calls_in(pieces))), text


@pytest.mark.parametrize(
    ("schema", "problem"),
    [
        ({"minProperties": 1}, "has minProperties"),
        ({"properties": {"a>b": {}}}, "has the key 'a>b'"),
        ({"properties": {"a": {"$ref": "#/nowhere"}}}, "refers to '#/nowhere'"),
        ({"properties": {"a": {"$ref": "#/properties/a"}}}, "nests references"),
        ({"properties": {"a": False}, "required": ["a"]}, "requires 'a'"),
        ({"properties": {"a": {"type": "string", "maxLength": "x"}}}, "has a maxLength"),
        ({"properties": {"a": {"allOf": [{"anyOf": [{}, {}]}] * 30}}}, "has too many combinations"),
    ],
)
def test_a_schema_that_tags_cannot_be_held_to_is_refused_by_name_and_still_read(tmp_path, monkeypatch, schema, problem):
    monkeypatch.setattr("slotserve.server.text.tools.schemas.MAX_STEPS", 10_000)
    family, tools = Family(tmp_path, TEMPLATES["qwen_xml"]), [Tool("odd", parameters=schema, strict=True)]
    with pytest.raises(InvalidParameterError, match=f"the schema of the tool 'odd' {problem}"):
        family.grammar(tools, required=True)
    assert decoded(family.read(family.written([("odd", {"a": "b"})], tools), tools).pieces) == [("odd", {"a": "b"})]


@pytest.mark.parametrize("name", ["qwen_xml", "gemma", "lfm"])
def test_unions_merge_and_a_property_may_be_named_as_a_keyword(tmp_path, name):
    inner = {"type": "object", "properties": {"title": {"type": "integer"}}, "required": ["title"]}
    base = {"properties": {"a": {"type": "string", "format": "uuid"}, "b": inner}, "required": ["b"]}
    kinds = [{"properties": {"kind": {"const": kind}}, "required": ["kind"]} for kind in ("x", [1])]
    tools = [Tool("f", parameters={"allOf": [{"$ref": "#/$defs/base"}], "anyOf": kinds, "$defs": {"base": base}})]
    family = Family(tmp_path, TEMPLATES[name])
    grammar = family.grammar(tools, required=True)
    right = {"a": "123e4567-e89b-12d3-a456-426614174000", "b": {"title": 1}, "kind": "x"}
    for change, fits in [({}, True), ({"kind": [1]}, True), ({"kind": "y"}, False), ({"b": {"title": "1"}}, False)]:
        assert family.accepts(grammar, family.written([("f", right | change)], tools)) == fits, change
