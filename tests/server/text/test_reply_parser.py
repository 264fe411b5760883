import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slotserve.server.service.request import merged
from slotserve.server.text.cursor import Cursor
from slotserve.server.text.grammars import ToolUse
from slotserve.server.text.reasoning import THINK, Reasoning
from slotserve.server.text.reply_parser import ReplyFormat, ReplyParser
from slotserve.server.text.tools import formats
from slotserve.server.text.tools.formats import GLM, HERMES, LLAMA, MISTRAL, MISTRAL_LIST, QWEN_XML, Tool
from tests.support.http import strict_json
from tests.support.replies import calls_in

STRING = {"type": "string"}
WRITE = {
    "properties": {
        "path": STRING,
        "content": STRING,
        "tag": {"anyOf": [STRING, {"type": "null"}]},
        "version": {"$ref": "#/$defs/version"},
        "mode": {"enum": ["644", "755"]},
        "size": {"type": ["number", "null"]},
        "force": {"allOf": [{"type": "boolean"}]},
        "lines": {"type": "array"},
    },
    "$defs": {"version": {"oneOf": [{"const": "3.10"}, {"type": "integer"}]}},
}
TOOLS = [
    Tool("get", parameters={"properties": {"city": STRING, "days": {"type": "integer"}}}),
    Tool("get_all"),
    Tool("write", parameters=WRITE),
]
SIGNATURES = ToolUse(tools=TOOLS).signatures
TRICKY = r'{"city": "}{ \" \\", "more": {"a": [1]}}'
GET, GET_ALL = [("call", "get"), ("arguments", TRICKY)], [("call", "get_all"), ("arguments", "{}")]


def hermes(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def parser_of(form=HERMES, reasoning=Reasoning.POSSIBLE, **options):
    return ReplyParser(ReplyFormat(form, THINK), reasoning, SIGNATURES, **options)


def parse(chunks, form=HERMES, reasoning=Reasoning.POSSIBLE, is_cut=True, **options):
    parser = parser_of(form, reasoning, **options)
    pieces = [piece for chunk in chunks for piece in parser.push(chunk)] + parser.finish(is_cut=is_cut)
    return [piece[:2] for piece in merged(pieces)]


CASES = [
    (HERMES, "Plain <b> text <tool", [("text", "Plain <b> text <tool")]),
    (HERMES, f"{hermes('get', TRICKY)}\n{hermes('get_all', '{}')}\n", GET + GET_ALL),
    (HERMES, f"Wait.{hermes('get', TRICKY)}\nDone.", [("text", "Wait."), *GET, ("text", "Done.")]),
    (HERMES, f"<think>\nHm <b></think>\n\n{hermes('get', TRICKY)}", [("reasoning", "Hm <b>"), *GET]),
    (HERMES, hermes("get", TRICKY) + "\n<tool", GET),
    (HERMES, hermes("get", TRICKY) + "And<tool", [*GET, ("text", "And")]),
    (HERMES, hermes("get", TRICKY)[:-4], GET),
    (HERMES, hermes("get", TRICKY[:-1]) + hermes("get_all", "{}"), GET + GET_ALL),
    (
        HERMES,
        r'<tool_call>{"arguments": {"a": "\ud83d"}, "name": "get"}</tool_call>',
        [("call", "get"), ("arguments", '{"a": "\ufffd"}')],
    ),
    (HERMES, "<think>never ends", [("reasoning", "never ends")]),
    (HERMES, "Not <think>first</think>", [("text", "Not <think>first</think>")]),
    (HERMES, '<tool_call>{"arguments": {}, "name": "get_all"}</tool_call>', GET_ALL),
    (HERMES, '<tool_call>{"name": "get_all"}</tool_call>', GET_ALL),
    (HERMES, "<tool_call>nonsense</tool_call>!", [("text", "<tool_call>nonsense</tool_call>!")]),
    (HERMES, '<tool_call>\n{"name": "ge', []),
    (HERMES, '<tool_call>\n{"name": "get", "arguments": {"ci', [("call", "get"), ("arguments", "{")]),
    (
        HERMES,
        "<tool_call>\n<function=get>\n<parameter=city>\n12\n</parameter>\n<parameter=days>\n3\n</parameter>\n"
        "</function>\n</tool_call>",
        [("call", "get"), ("arguments", '{"city": "12", "days": 3}')],
    ),
    (LLAMA, f'{{"name": "get", "parameters": {TRICKY}}}; {{"name":"get_all","parameters":{{}}}}', GET + GET_ALL),
    (LLAMA, '{"name": "Ada", "age": 3}', [("text", '{"name": "Ada", "age": 3}')]),
    (LLAMA, " [1, 2]", [("text", " [1, 2]")]),
    (
        MISTRAL_LIST,
        f'[TOOL_CALLS] [{{"name": "get", "arguments": {TRICKY}, "id": "abc"}}, '
        '{"name": "get_all", "arguments": {}}]',
        GET + GET_ALL,
    ),
    (MISTRAL, f"Sure.[TOOL_CALLS]get[ARGS]{TRICKY}[TOOL_CALLS]get_all[ARGS]{{}}", [("text", "Sure."), *GET, *GET_ALL]),
    (MISTRAL, "[TOOL_CALLS]get_all[CALL_ID]a1[ARGS]{}[TOOL_CALLS]get_all[CALL_ID]a2[ARGS]{}", GET_ALL * 2),
    (GLM, f"\nget\n{TRICKY}get_all\n{{}}", GET + GET_ALL),
    (GLM, "get well soon", [("text", "get well soon")]),
]


@pytest.mark.parametrize(("form", "text", "expected"), CASES)
def test_whole_and_by_the_character(form, text, expected):
    assert parse([text], form) == expected
    assert parse(text, form) == expected


FRAGMENTS = [
    "<tool_call>",
    "</tool_call>",
    "<think>",
    "</think>",
    "[TOOL_CALLS]",
    "get[ARGS]",
    "get\n",
    "{",
    "}",
    "[",
    "]",
]
FRAGMENTS += ['{"name": "get", "arguments": ', '"', "\\", " ", "\n", ",", "a", "<"]


@given(
    st.lists(st.sampled_from(FRAGMENTS)), st.sampled_from([HERMES, LLAMA, MISTRAL, MISTRAL_LIST, GLM]), st.booleans()
)
def test_how_the_text_is_cut_makes_no_difference(fragments, form, one_call):
    text = "".join(fragments)
    assert (
        parse(text, form, one_call=one_call)
        == parse([text], form, one_call=one_call)
        == parse(fragments, form, one_call=one_call)
    )


def test_arguments_stream_before_the_call_ends():
    parser = parser_of()
    assert [piece[:2] for piece in merged(parser.push(hermes("get", '{"city": "Ro')[:-14]))] == [
        ("call", "get"),
        ("arguments", '{"city": "Ro'),
    ]


def test_a_required_call_that_is_cut_inside_its_opener_leaves_no_text():
    parser = parser_of(required=True)
    assert parser.push("<tool") + parser.finish(is_cut=True) == []


def test_reasoning_that_the_template_opened():
    assert parse("Hm.</think> Yes", reasoning=Reasoning.OPEN) == [("reasoning", "Hm."), ("text", "Yes")]


def test_only_one_call_where_one_is_allowed():
    assert parse([hermes("get", TRICKY) * 2], one_call=True) == GET


def calls(text, form=QWEN_XML):
    """The arguments of each call in a reply that the model ended, or None for one that was left unfinished."""
    results = []
    for chunks in ([text], text):
        parser = parser_of(form)
        pieces = [piece for chunk in chunks for piece in parser.push(chunk)] + parser.finish(is_cut=False)
        assert not [piece for piece in pieces if piece.kind == "text"]
        results.append([decoded(arguments) for _, arguments in calls_in(pieces)])
        assert parser.made_calls == (None not in results[-1])
    assert results[0] == results[1]
    return results[0]


def decoded(arguments):
    try:
        return strict_json(arguments)
    except json.JSONDecodeError:
        return None


def tag(key, value):
    return f"<parameter={key}>\n{value}\n</parameter>\n"


def xml(*parts):
    return f"<tool_call>\n<function=write>\n{''.join(parts)}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        *(("tag", text, text) for text in ("3.10", "2920", "NaN", "true", "[1]", '"a"', "nullify", "None of it", "")),
        *(("tag", text, None) for text in ("null", "None")),
        *(("content", text, text) for text in ("null", "  a\n\n", "\n\tb ", '{"a": 1}', "\\n\\")),
        ("content", "Write <parameter=path> to name a file.", "Write <parameter=path> to name a file."),
        ("content", "End with </parameter> and </function>.", "End with </parameter> and </function>."),
        ("content", "So:\n<parameter=path>\nb", "So:\n<parameter=path>\nb"),
        ("content", f"So:\n{xml(tag('path', 'b'), tag('tag', 'c'))}", f"So:\n{xml(tag('path', 'b'), tag('tag', 'c'))}"),
        ("content", "So:\n</parameter>\n</function>\nDone", "So:\n</parameter>\n</function>\nDone"),
        ("content", "So:\n</tool_call>\n<tool_call>", "So:\n</tool_call>\n<tool_call>"),
        ("version", "3.10", "3.10"),
        ("version", "3", 3),
        ("mode", "644", "644"),
        ("size", " 2.5 ", 2.5),
        ("size", "Infinity", "Infinity"),
        ("size", "about 3", "about 3"),
        ("force", "True", True),
        ("lines", "['a', None, 1,]", ["a", None, 1]),
        ("lines", '["</parameter>\\n</function>"]', ["</parameter>\n</function>"]),
        ("lines", "[1, {a b c]", "[1, {a b c]"),
        ("lines", "[1] or so", "[1] or so"),
        ("unlisted", "12", "12"),
    ],
)
def test_a_value_in_tags_is_whole_and_has_its_schemas_type(key, text, value):
    assert calls(xml(tag("path", "a"), tag(key, text))) == [{"path": "a", key: value}]
    assert calls(xml(tag(key, text), tag("path", "a"))) == [{"path": "a", key: value}]


A, B = tag("path", "a"), tag("content", "b")
BOTH = {"path": "a", "content": "b"}


@pytest.mark.parametrize(
    ("form", "text", "expected"),
    [
        (QWEN_XML, xml(A, "</function>\n<function=write>\n", B), [{"path": "a"}, {"content": "b"}]),
        (QWEN_XML, xml(A, "<function=write>\n", B), [{"path": "a"}, {"content": "b"}]),
        (QWEN_XML, xml(A, B).removeprefix("<tool_call>"), [BOTH]),
        (QWEN_XML, xml(A, B).replace("</function>", ""), [BOTH]),
        (QWEN_XML, xml(A, B).replace("\n", ""), [BOTH]),
        (QWEN_XML, xml(A, B).partition("</function>")[0], [BOTH]),
        (QWEN_XML, xml(A.replace("</parameter>\n", ""), B) * 2, [BOTH, BOTH]),
        (QWEN_XML, xml(A, B.replace("</parameter>\n", "")) + xml(A, B), [BOTH, BOTH]),
        (QWEN_XML, xml(A, B).replace("b\n</parameter>\n</function>", "b") * 2, [BOTH, BOTH]),
        (QWEN_XML, "<tool_call>\n<function=get_all>\n</tool_call>\n<tool_call>\n<function=get_all>", [{}, {}]),
        (MISTRAL, "[TOOL_CALLS]get_all[ARGS][TOOL_CALLS]get_all[ARGS]", [{}, {}]),
        (formats.GEMMA, "<|tool_call>call:get_all<tool_call|>", [{}]),
        (formats.MINIMAX, '<invoke name="write"><parameter name="path">a</parameter></invoke>', [{"path": "a"}]),
        (HERMES, hermes("write", json.dumps(BOTH)).replace("\n{", "\n```json\n{").replace("}\n", "}\n```\n"), [BOTH]),
        (QWEN_XML, xml(A, B, A), [BOTH]),
        (QWEN_XML, xml(A, B, tag("path", "c")), [None]),
        (QWEN_XML, xml(A, "and then\n", B), [None]),
        (QWEN_XML, xml(A, B).partition("b\n")[0], [None]),
        (QWEN_XML, hermes("write", json.dumps(BOTH)), [BOTH]),
        (
            formats.GLM_45,
            "<tool_call>write<arg_key>path</arg_key> <arg_value> a\n</arg_value></tool_call>",
            [{"path": " a\n"}],
        ),
        (formats.GLM_47, "<tool_call>write\n<arg_key>path</arg_key>\n<arg_value>a</tool_call>", [{"path": "a"}]),
        (HERMES, hermes("write", """{'path': 'a', content: "b",}"""), [BOTH]),
        (HERMES, hermes("write", '{"path": "a"}, "content": "b"'), [BOTH]),
        (HERMES, hermes("write", json.dumps(json.dumps(BOTH))), [BOTH]),
        (
            HERMES,
            hermes("write", '{"path": "\\d\n\\ud83d\\ude00\\ude00", "tag": NaN}'),
            [{"path": "\\d\n😀\ufffd", "tag": "NaN"}],
        ),
        (HERMES, hermes("write", '{"path": "a" "content": "b"}') + hermes("get_all", "{}"), [None, {}]),
        (HERMES, hermes("write", '{"lines": ' + "[" * 5000), [None]),
        (formats.KIMI, "<|tool_call_begin|>get_all:7<|tool_call_argument_begin|><|tool_call_end|>", [{}]),
        (formats.PHI, 'functools[{"name": "get_all", "arguments": {}}]', [{}]),
        (formats.PHI, '<|tool_call|>{"name": "get_all", "parameters": {}}<|/tool_call|>', [{}]),
        (
            formats.LFM,
            "<|tool_call_start|>[write(path='it's\\x41', lines=(.5, None))]",
            [{"path": "it'sA", "lines": [0.5, None]}],
        ),
        (formats.LFM, '<|tool_call_start|>[write(path="""a"b""")]<|tool_call_end|>', [{"path": 'a"b'}]),
        (formats.LFM, '<|tool_call_start|>[write("a", "b")]<|tool_call_end|>', [None]),
        (
            formats.GEMMA,
            '<|tool_call>call:write{<|"|>path<|"|>: "a", tag:None<tool_call|>',
            [{"path": "a", "tag": None}],
        ),
    ],
)
def test_imperfect_markup_is_mended_or_the_call_left_unfinished(form, text, expected):
    assert calls(text, form) == expected


@pytest.mark.parametrize(
    ("form", "text"), [(QWEN_XML, "<tool_call>\n<function=write>"), (formats.MINIMAX, '<invoke name="other"></invoke>')]
)
def test_markup_that_may_not_be_a_call_stays_text(form, text):
    assert parse(text, form, is_cut=False) == [("text", text)]


def test_a_call_inside_reasoning_counts_only_if_the_reasoning_never_ends():
    call = hermes("get_all", "{}")
    assert parse(f"<think>So {call}", is_cut=False) == [("reasoning", "So "), *GET_ALL]
    assert parse(f"<think>So {call}") == [("reasoning", f"So {call}")]
    assert parse(f"<think>So {call}?</think>No", is_cut=False) == [("reasoning", f"So {call}?"), ("text", "No")]


@pytest.mark.parametrize(
    ("form", "start", "repeated"),
    [
        (HERMES, "", "<tool_call> "),
        (HERMES, "", '<tool_call>{"a'),
        (HERMES, "<think>", "<tool_call>"),
        (HERMES, '<tool_call>{"name": "get", "arguments": {"a": "', "\\n "),
        (HERMES, "", " "),
        (QWEN_XML, "<tool_call><function=write><parameter=content>", "<parameter=x></function>"),
        (QWEN_XML, "<tool_call><function=write><parameter=content>", "</parameter> "),
        (QWEN_XML, "<tool_call><function=write><parameter=content>", "</tool_call> a"),
        (QWEN_XML, "<tool_call><function=write><parameter=content>", "</parameter></function>"),
        (QWEN_XML, "", xml(tag("content", "<parameter=a>"), tag("lines", "['"))),
    ],
)
def test_reading_takes_linear_work(monkeypatch, form, start, repeated):
    looked_at, original = [], Cursor.slice
    monkeypatch.setattr(Cursor, "slice", lambda *given: (looked_at.append(len(text := original(*given))), text)[1])

    def work(times):
        looked_at.clear()
        parse([start, *[repeated] * times], form, is_cut=False)
        return sum(looked_at) + len(looked_at)

    assert work(240) < 6 * work(60)  # and not 16 times
