import json

import jsonschema
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from slotserve.server import ServeSettings
from tests.support.http import CHAT, HI, serving
from tests.support.scripted import Scripted
from tests.support.strict import validated
from tests.support.templates import TEMPLATES, THINKING, text_files_with

SCHEMA = {
    "type": "object",
    "properties": {"on": {"type": "boolean"}},
    "required": ["on"],
    "additionalProperties": False,
}
LIGHT = {"type": "function", "function": {"name": "set_light", "description": "Switch the lamp", "parameters": SCHEMA}}
CLOCK = {"type": "function", "function": {"name": "get_time"}}
NAMED = {"type": "function", "function": {"name": "set_light"}}
CALL = '<tool_call>\n{"name": "set_light", "arguments": {"on": true}}\n</tool_call>'
REPLAY = [
    {"role": "user", "content": [{"type": "text", "text": "Light on"}]},
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [
            {"id": "c1", "type": "function", "function": {"name": "set_light", "arguments": '{"on":"yes!"}'}}
        ],
    },
    {"role": "tool", "tool_call_id": "c1", "content": "lamp is lit"},
]


async def both_ways(api, **body):
    """The whole reply, checked to equal the streamed one as the official client puts that together."""
    whole = validated(ChatCompletion, await api.post(CHAT, **body)).choices[0]
    state = ChatCompletionStreamState()
    for chunk in await api.stream(CHAT, **body):
        state.handle_chunk(validated(ChatCompletionChunk, chunk))
    streamed = state.current_completion_snapshot.choices[0]

    def essence(choice):
        calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()]
        return choice.finish_reason, choice.message.content or "", getattr(choice.message, "reasoning", None), calls

    assert essence(streamed) == essence(whole)
    return whole


async def test_a_named_call_is_enforced_and_its_first_delta_is_complete(api):
    body = {"messages": HI, "tools": [CLOCK, LIGHT], "tool_choice": NAMED, "temperature": 0, "max_tokens": 64}
    choice = await both_ways(api, **body)
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("stop", None, "set_light")
    jsonschema.validate(json.loads(call.function.arguments), SCHEMA)
    deltas = [chunk["choices"][0]["delta"] for chunk in await api.stream(CHAT, **body)]
    first = next(delta for delta in deltas if "tool_calls" in delta)["tool_calls"][0]
    assert (first.keys(), first["function"]["name"]) == ({"index", "id", "type", "function"}, "set_light")


async def test_a_required_call_is_made_or_reported_as_cut_off(api):
    body = {"messages": HI, "tools": [LIGHT], "tool_choice": "required", "temperature": 0}
    choice = await both_ways(api, **body, max_tokens=64)
    assert choice.finish_reason == "tool_calls"
    jsonschema.validate(json.loads(choice.message.tool_calls[0].function.arguments), SCHEMA)
    cut = await both_ways(api, **body, max_tokens=9)
    assert (cut.finish_reason, cut.message.content, cut.message.tool_calls) == ("length", "", None)


async def test_a_template_that_ignores_tools_is_still_told_everything(real_model):
    async with serving(real_model, backend := Scripted(real_model, f"On it.{CALL}{CALL}<|im_end|>")) as api:
        choice = await both_ways(api, messages=REPLAY, tools=[LIGHT])
        single = await both_ways(api, messages=HI, tools=[LIGHT], parallel_tool_calls=False)
        refused = await both_ways(api, messages=HI, tools=[LIGHT], tool_choice="none")
    assert all(text in backend.prompts[0] for text in ("Switch the lamp", '{"on": "yes!"}', "lamp is lit"))
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "On it.")
    assert len({call.id for call in choice.message.tool_calls}) == 2
    assert (single.finish_reason, len(single.message.tool_calls)) == ("tool_calls", 1)
    assert (refused.finish_reason, refused.message.tool_calls) == ("stop", None)


@pytest.mark.parametrize(
    ("family", "control_tokens"),
    [
        *((name, True) for name in ("hermes", "llama", "mistral_list", "glm", "harmony", "gemma", "glm_45")),
        *((name, False) for name in ("hermes", "mistral", "qwen_xml")),
    ],
)
async def test_each_format_is_enforced_on_a_model_that_knows_nothing(
    tmp_path, real_model, tiny_model, family, control_tokens
):
    files = text_files_with(tmp_path, real_model, TEMPLATES[family], control_tokens=control_tokens)
    strict = {**LIGHT, "function": {**LIGHT["function"], "strict": True}}
    async with serving(tiny_model, tokenizer=str(files)) as api:
        shown = await api.post("/tokenize", messages=REPLAY, tools=[LIGHT])
        prompt = (await api.post("/detokenize", tokens=shown["tokens"]))["prompt"]
        assert all(text in prompt for text in ("Tools: ", "Switch the lamp", "yes!", "lamp is lit"))
        assert "<tool_response>" not in prompt
        for seed in range(3):
            body = {"messages": HI, "seed": seed, "max_tokens": 200, "logit_bias": {"2": 3}}
            if family == "harmony":  # which may reason first, until its token ends that
                body["logit_bias"][str(api.server.state.model.text.chat.reasoning_end_ids[0])] = 20
            choice = await both_ways(api, **body, tools=[LIGHT, CLOCK], tool_choice="required")
            assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
            for call in choice.message.tool_calls:
                schema = {"set_light": SCHEMA, "get_time": {"const": {}}}[call.function.name]
                jsonschema.validate(json.loads(call.function.arguments), schema)
        free = await both_ways(api, messages=HI, tools=[strict], seed=0, max_tokens=6)
        assert (free.finish_reason, free.message.tool_calls) == ("length", None)


async def test_a_strict_tool_is_held_to_its_schema_once_the_model_begins_a_call(tmp_path, real_model, tiny_model):
    files = text_files_with(tmp_path, real_model, TEMPLATES["hermes"])
    strict = {**LIGHT, "function": {**LIGHT["function"], "strict": True}}
    async with serving(tiny_model, tokenizer=str(files)) as api:
        choice = await both_ways(api, messages=HI, tools=[strict], seed=0, logit_bias={"3": 100, "2": 50})
    jsonschema.validate(json.loads(choice.message.tool_calls[0].function.arguments), SCHEMA)


@pytest.mark.parametrize("control_tokens", [True, False])
async def test_reasoning_has_its_own_field(tmp_path, real_model, control_tokens):
    files = text_files_with(tmp_path, real_model, THINKING, control_tokens=control_tokens)
    async with serving(files, backend := Scripted(files, "<think>\nLet me see.</think>\n\nFour.<|im_end|>")) as api:
        message = (await both_ways(api, messages=HI)).message
        usage = (await api.post(CHAT, messages=HI))["usage"]
        await api.post(CHAT, messages=HI, reasoning_effort="none")
    assert (message.reasoning, message.reasoning_content, message.content) == ("Let me see.", "Let me see.", "Four.")
    assert 4 < usage["completion_tokens_details"]["reasoning_tokens"] < usage["completion_tokens"]
    assert backend.prompts[-1].endswith("<think></think>")


async def test_a_format_applies_after_the_reasoning(tmp_path, real_model, tiny_model):
    files = text_files_with(tmp_path, real_model, THINKING)
    body = {"messages": HI, "seed": 1, "logit_bias": {"8": 9}, "structured_outputs": {"regex": "a/b\n[0-9]{3}"}}
    async with serving(tiny_model, tokenizer=str(files)) as api:
        choice = await both_ways(api, **body, chat_template_kwargs={"opened": True})
    assert choice.message.reasoning
    assert (choice.message.content[:4], choice.message.content[4:].isdigit(), choice.finish_reason) == (
        "a/b\n",
        True,
        "stop",
    )


async def test_flags_choose_the_formats_and_a_call_token_ends_the_turn(tmp_path, real_model):
    files = text_files_with(tmp_path, real_model, TEMPLATES["harmony"])
    (files / "chat_template.jinja").write_text("{{ messages | tojson }}<|start|>assistant")
    script = (
        "<|channel|>analysis<|message|>Dark.<|end|><|start|>assistant"
        '<|channel|>commentary to=functions.set_light json<|message|>{"on": true}<|call|>Never said'
    )
    async with serving(files, Scripted(files, script), tool_call_parser="openai") as api:
        choice = await both_ways(api, messages=HI, tools=[LIGHT])
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.reasoning, choice.message.content) == ("tool_calls", "Dark.", None)
    assert (call.function.name, call.function.arguments) == ("set_light", '{"on": true}')
    async with serving(files, Scripted(files, "[THINK]Hm[/THINK]Yes<|im_end|>"), reasoning_parser="mistral") as api:
        message = (await both_ways(api, messages=HI)).message
    assert (message.reasoning, message.content) == ("Hm", "Yes")


async def test_a_call_that_breaks_off_is_not_taken_for_whole_and_can_be_sent_back(tmp_path, real_model):
    files = text_files_with(tmp_path, real_model, TEMPLATES["qwen_xml"])
    script = "<tool_call>\n<function=set_light>\n<parameter=room>\nhal<|im_end|>"
    async with serving(files, backend := Scripted(files, script)) as api:
        choice = await both_ways(api, messages=HI, tools=[LIGHT])
        (call,) = choice.message.tool_calls
        result = {"role": "tool", "tool_call_id": call.id, "content": "not JSON"}
        await api.post(CHAT, messages=[*HI, choice.message.model_dump(), result], tools=[LIGHT])
        tools = [{"name": "set_light", "input_schema": SCHEMA}]
        message = await api.post("/v1/messages", messages=HI, tools=tools, max_tokens=99)
    assert (choice.finish_reason, call.function.arguments) == ("stop", '{"room": "hal')
    assert '{"room": "hal' in backend.prompts[2]
    assert (message["stop_reason"], message["content"][0]["input"]) == (
        "end_turn",
        {"unparsed_arguments": '{"room": "hal'},
    )


@pytest.mark.parametrize("setting", ["tool_call_parser", "reasoning_parser"])
def test_an_unknown_format_is_refused_with_the_list(setting):
    with pytest.raises(ValueError, match=r"must be one of .*gemma4.*, and is 'nope'"):
        ServeSettings(model="m", **{setting: "nope"})


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [CLOCK], "tool_choice": NAMED}, "tool_choice"),
        ({"tools": [LIGHT, LIGHT]}, "tools"),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"tools": [{"function": {"name": 'a"b'}}]}, "tools"),
        ({"tools": [{"function": {"name": "a", "parameters": {"properties": 3}}}], "tool_choice": "required"}, "tools"),
    ],
)
async def test_bad_tools_are_named(api, fields, param):
    assert (await api.error(CHAT, messages=HI, **fields))["param"] == param
