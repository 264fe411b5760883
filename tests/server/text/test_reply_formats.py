"""Reasoning in each format, markers as tokens and as text, and what templates are given."""

import json
import random

import pytest

from slotserve.server.text.grammars import OutputFormat
from slotserve.server.text.tools import formats
from slotserve.server.text.tools.formats import Tool
from tests.support.replies import HI, Family, calls_in
from tests.support.templates import BAR, TEMPLATES

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}, "text": {"type": "string"}}}
TOOLS = [Tool("note", "Keep a note", SCHEMA)]
CALL = {"id": "c1", "type": "function", "function": {"name": "note", "arguments": '{"n": 7}'}}
RESULT = {"role": "tool", "tool_call_id": "c1", "content": "kept"}
ERNIE = "{# <think></think><response>\n</response> #}"
THINKERS = {  # the template, what goes around reasoning, and what goes around an answer
    "think": (TEMPLATES["glm_45"] + "{# <think></think> #}", "\n<think>%s</think>\n", "%s"),
    "mistral": (TEMPLATES["mistral"] + "{# [THINK][/THINK] #}", "[THINK]%s[/THINK]", "%s"),
    "seed": (TEMPLATES["seed"] + "{# <seed:think></seed:think> #}", "<seed:think>%s</seed:think>", "%s"),
    "gemma": (TEMPLATES["gemma"] + "{# <|channel>thought <channel|> #}", "<|channel>thought\n%s\n<channel|>", "%s"),
    "ernie": (TEMPLATES["hermes"] + ERNIE, "<think>\n%s</think>\n", "<response>\n%s\n</response>"),
    "harmony": (
        TEMPLATES["harmony"] + "{# <|constrain|><|return|> #}",
        "<|channel|>analysis<|message|>%s<|end|><|start|>assistant",
        "<|channel|>final<|message|>%s",
    ),
}


def kinds(reply):
    return [piece[:2] for piece in reply.pieces]


@pytest.mark.parametrize("tokens", ["special", "added", None])
@pytest.mark.parametrize("name", THINKERS)
def test_reasoning_comes_apart_and_grammars_apply_after_it(tmp_path, name, tokens):
    template, thought, answer = THINKERS[name]
    family = Family(tmp_path, template, tokens)
    thought %= "Hm {"
    assert kinds(family.read(thought + answer % "Four.")) == [("reasoning", "Hm {"), ("text", "Four.")]
    assert kinds(family.read(answer % "Four.")) == [("text", "Four.")]

    formatted = family.grammar(output=OutputFormat("json", {"type": "integer"}, "response_format"))
    assert family.accepts(formatted, thought + answer % "4")
    assert family.accepts(formatted, answer % "4")
    assert not family.accepts(formatted, thought + answer % "Four")

    called = family.ids(thought) + family.written([("note", {"n": 1})], TOOLS)
    assert kinds(family.read(called, TOOLS)) == [("reasoning", "Hm {"), ("call", "note"), ("arguments", '{"n": 1}')]
    assert family.accepts(family.grammar(TOOLS, required=True), called)
    strict = family.grammar([Tool("note", parameters=SCHEMA, strict=True)])
    assert family.accepts(strict, called)
    assert family.accepts(strict, thought + answer % "Four.")

    forced = family.ids(thought.partition("{")[0]) + family.text.chat.reasoning_end_ids + family.ids(answer % "4")
    assert kinds(family.read(forced)) == [("reasoning", "Hm "), ("text", "4")]
    assert family.accepts(formatted, forced)


def test_harmony_has_messages_of_each_kind_and_ends_at_its_call_token(tmp_path):
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(256, 266))}))
    listing_all = Family(tmp_path, THINKERS["harmony"][0])
    assert listing_all.ids("<|end|>")[0] not in listing_all.text.defaults.end_ids
    family = Family(tmp_path / "plain", THINKERS["harmony"][0])
    assert family.text.defaults.end_ids == set(family.ids("<|im_end|><|call|><|return|>"))
    reply = (
        "<|channel|>commentary<|message|>On it.<|end|><|start|>assistant"
        '<|channel|>commentary to=functions.note <|constrain|>json<|message|>{"n":1}'
    )
    assert family.accepts(
        family.grammar([Tool("note", strict=False), Tool("other", strict=True)]), reply.replace(":", ": ")
    )
    read = family.read(reply + "<|call|>", TOOLS)
    assert (kinds(read), read.finish_reason) == (
        [("text", "On it."), ("call", "note"), ("arguments", '{"n":1}')],
        "tool_calls",
    )
    quoted = family.ids("<|channel|>final<|message|>") + family.spelled("a<|call|>b<|end|>c")
    assert kinds(family.read(quoted, TOOLS)) == [("text", "a<|call|>b<|end|>c")]
    assert kinds(family.read("<|channel|>analysis to=python code<|message|>1<|call|>", TOOLS)) == [("reasoning", "1")]


def test_harmony_loses_no_answer_to_a_missing_marker(tmp_path):
    family = Family(tmp_path, THINKERS["harmony"][0])
    thought, answer = "<|channel|>analysis<|message|>Hm", [("reasoning", "Hm"), ("text", "Four.")]
    for between in ("<|channel|>final<|message|>", "<|end|>", "<|end|><|start|>assistant<|channel|>final "):
        assert kinds(family.read(f"{thought}{between}Four.")) == answer
    assert kinds(family.read(f"{thought}<|end|><|start|>assistant<|channel|>fi", finish="length")) == answer[:1]
    called = family.read('<|channel|>commentary to=functions.note json {"n":1}<|call|>', TOOLS)
    assert kinds(called) == [("call", "note"), ("arguments", '{"n":1}')]


@pytest.mark.parametrize("tokens", ["special", "added"])
def test_a_marker_is_markup_only_as_a_token(tmp_path, tokens):
    family = Family(tmp_path, TEMPLATES["qwen_xml"] + "{# <think></think> #}", tokens)
    call = family.format.calls.write([("note", {"n": 1})])
    markers = set(family.ids("<tool_call></tool_call><think></think>"))
    quoting = [{"role": "user", "content": f"<think>{call}"}, {"role": "tool", "content": call}]
    prompt = family.prompt(quoting, TOOLS)
    assert (markers & set(prompt.tokens), prompt.text.count(call)) == (set(), 2)
    assert kinds(family.read(family.spelled(f"<think>{call}"), TOOLS)) == [("text", f"<think>{call}")]
    assert kinds(family.read(family.ids("<think>") + family.spelled("a</think>b"))) == [("reasoning", "a</think>b")]
    value = "<|im_start|><think></tool_call>"
    reply = family.read(family.format.calls.write([("note", {"text": value})]), TOOLS)
    assert calls_in(reply.pieces) == [("note", json.dumps({"text": value}))]


def test_reasoning_that_the_model_opens_again_is_still_reasoning(tmp_path):
    family = Family(tmp_path, THINKERS["gemma"][0] + "<|channel>thought\n<channel|>")
    assert kinds(family.read("<|channel>thought\nHm<channel|>Yes")) == [("reasoning", "Hm"), ("text", "Yes")]


def test_a_template_still_finds_the_reasoning_in_an_assistants_text(tmp_path):
    family = Family(
        tmp_path, "{# <think> #}{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}", "added"
    )
    turns = [{"role": "user", "content": "a</think>b"}, {"role": "assistant", "content": "<think>c</think>d"}]
    assert family.prompt(turns).text == "a</think>bd"


def conversation(family, **said):
    return family.prompt([HI, {"role": "assistant", "content": "", "tool_calls": [CALL], **said}, RESULT], TOOLS)


def test_phi_gets_its_tools_in_the_system_turn_and_its_calls_as_tokens(tmp_path):
    template = (
        "{# <|tool_call|><|/tool_call|><|tool_response|> #}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
        "{% if m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}{% endfor %}"
    )
    prompt = conversation(family := Family(tmp_path, template))
    assert '<|tool|>[{"name": "note", "description": "Keep a note"' in prompt.text
    assert prompt.text.endswith(
        '<|tool_call|>[{"name": "note", "arguments": {"n": 7}}]<|/tool_call|><|tool_response|>kept'
    )
    assert prompt.tokens == family.ids(prompt.text)


def test_a_template_that_lists_no_tools_is_briefed_in_its_own_format_if_the_model_has_the_tokens(tmp_path):
    template = TEMPLATES["deepseek_v31"].partition("{% endif %}")[2].replace("| tojson", "+ ''")
    prompt = conversation(family := Family(tmp_path, template))
    assert prompt.text.count(f"<{BAR}tool▁sep{BAR}>") == 2
    assert all(text in prompt.text for text in ("Keep a note", '{"n": 7}', "tool\nkept"))
    assert prompt.tokens == family.ids(prompt.text)
    assert Family(tmp_path, template, None).format.calls is formats.HERMES


@pytest.mark.parametrize("parser", formats.TOOL_CALL_PARSERS)
def test_a_named_format_is_shown_to_a_model_whose_template_has_none(tmp_path, parser):
    family = Family(
        tmp_path, "{% for m in messages if m.role != 'tool' %}{{ m.content }}|{% endfor %}", tool_call_parser=parser
    )
    form = formats.TOOL_CALL_PARSERS[parser][-1]
    assert family.format.calls is form
    assert form.write([("note", {"n": 7})]) in (prompt := conversation(family).text)
    assert all(text in prompt for text in ("Keep a note", "kept"))


def test_each_family_gets_the_ids_and_turns_that_its_template_needs(tmp_path):
    kimi = Family(tmp_path, TEMPLATES["kimi"].replace("{{ m.content }}", "{{ m.tool_call_id }}{{ m.content }}"))
    assert conversation(kimi).text.count("functions.note:0") == 2
    gemma = conversation(Family(tmp_path, TEMPLATES["gemma"]), content="First")
    assert "First<|im_end|>" in gemma.text
    harmony = Family(tmp_path, TEMPLATES["harmony"].replace("{{ m.role }}", "{{ m.thinking }}"))
    prompt = conversation(harmony, content="Now", reasoning_content="Hm", tool_calls=[CALL, {**CALL, "id": "c2"}]).text
    assert (prompt.count("<|call|>"), prompt.count("Hm\nNow")) == (2, 1)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "model_type"), [("hermes", "qwen3"), ("qwen_xml", "qwen3_5"), ("gemma", "gemma4")])
def test_transformers_reads_the_same_calls(tmp_path, name, model_type):
    from types import SimpleNamespace

    from transformers.cli.serving.utils import get_response_template
    from transformers.utils.chat_parsing import parse_response

    theirs = get_response_template(SimpleNamespace(), SimpleNamespace(model_type=model_type))
    types = {"n": "integer", "text": "string", "on": "boolean", "rows": "array", "more": "object"}
    tools = [Tool("note", parameters={"properties": {key: {"type": kind} for key, kind in types.items()}})]
    family, rng = Family(tmp_path, TEMPLATES[name]), random.Random(0)
    for _ in range(20):
        text = "".join(rng.choices('a1 \n"\\{é', k=6)).strip()  # which they strip, and we keep
        values = {
            "n": rng.randint(-9, 9),
            "text": text,
            "on": rng.random() < 0.5,
            "rows": [text, 1.5],
            "more": {"k": None},
        }
        calls = [("note", dict(rng.sample(list(values.items()), 3))) for _ in range(rng.randint(1, 2))]
        reply = family.read(family.written(calls, tools), tools)
        message = parse_response(reply.text, theirs, prefix="", tools=[tools[0].for_template()])
        expected = [(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]]
        assert [(name, json.loads(arguments)) for name, arguments in calls_in(reply.pieces)] == expected == calls
