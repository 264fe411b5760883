import pytest
from hypothesis import given
from hypothesis import strategies as st

from slotserve.server.service.request import merged
from slotserve.server.text.reasoning import Reasoning
from slotserve.server.text.reply_parser import ReplyParser
from slotserve.server.text.tools.formats import GLM, HERMES, LLAMA, MISTRAL, MISTRAL_LIST, Tool

TOOLS = [
    Tool("get", parameters={"properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}),
    Tool("get_all"),
]
TRICKY = r'{"city": "}{ \" \\", "more": {"a": [1]}}'
GET, GET_ALL = [("call", "get"), ("arguments", TRICKY)], [("call", "get_all"), ("arguments", "{}")]


def hermes(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def parse(chunks, form=HERMES, reasoning=Reasoning.POSSIBLE, one_call=False):
    parser = ReplyParser(reasoning, form, TOOLS, one_call=one_call)
    pieces = [piece for chunk in chunks for piece in parser.push(chunk)] + parser.push("", last=True)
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
    (HERMES, '<tool_call>\n{"name": "get", "arguments": {"ci', [("call", "get"), ("arguments", '{"ci')]),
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
    parser = ReplyParser(Reasoning.NONE, HERMES, TOOLS, one_call=False)
    assert [piece[:2] for piece in merged(parser.push(hermes("get", '{"city": "Ro')[:-14]))] == [
        ("call", "get"),
        ("arguments", '{"city": "Ro'),
    ]


def test_a_required_call_that_is_cut_inside_its_opener_leaves_no_text():
    parser = ReplyParser(Reasoning.NONE, HERMES, TOOLS, one_call=False, required=True)
    assert parser.push("<tool") + parser.push("", last=True) == []


def test_reasoning_that_the_template_opened():
    assert parse("Hm.</think> Yes", reasoning=Reasoning.OPEN) == [("reasoning", "Hm."), ("text", "Yes")]


def test_only_one_call_where_one_is_allowed():
    assert parse([hermes("get", TRICKY) * 2], one_call=True) == GET
