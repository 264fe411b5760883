"""Nulls, refusals, and replies that end in awkward places."""

from tests.support.http import CHAT, COMPLETIONS, HI, serving
from tests.support.scripted import Scripted

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"


async def test_null_is_the_same_as_omitted_inside_objects(real_model):
    item = dict.fromkeys(["type", "role", "call_id", "name", "arguments"])
    block = dict.fromkeys(["text", "thinking", "id", "name", "tool_use_id", "is_error"])
    async with serving(real_model, backend := Scripted(real_model, "<|im_end|>")) as api:
        await api.post(CHAT, messages=HI, tools=[{"type": None, "function": {"name": "f"}}])
        reply = await api.post(RESPONSES, input=[{**item, "content": "Hi"}], tools=[{"type": None, "name": "f"}])
        await api.post(
            MESSAGES,
            max_tokens=1,
            messages=[{"role": "user", "content": [{**block, "type": "text", "text": "Hi"}]}],
            tools=[{"name": "f", "input_schema": {"type": "object", "properties": {}, "additionalProperties": False}}],
            tool_choice={"type": None, "name": None},
        )
    assert reply["tools"][0]["type"] == "function"
    assert len(set(backend.prompts)) == 1


async def test_fields_that_cannot_be_honoured_are_refused(real_model):
    names = ["structural_tag", "guided_whitespace_pattern", "logits_processors"]
    async with serving(real_model, Scripted(real_model, "<|im_end|>")) as api:
        for name in (*names, "return_tokens_as_token_ids"):
            assert (await api.error(COMPLETIONS, prompt="a", **{name: True}))["param"] == name
            await api.post(CHAT, messages=HI, **{name: False})
        assert (await api.error("/tokenize", messages=HI, add_special_tokens=True))["param"] == "add_special_tokens"
        assert (await api.error(RESPONSES, input="a", store=True))["param"] == "store"


async def test_a_failed_tool_result_says_so(real_model):
    result = {"type": "tool_result", "tool_use_id": "a", "content": "no lamp", "is_error": True}
    async with serving(real_model, backend := Scripted(real_model, "a")) as api:
        await api.post(MESSAGES, max_tokens=1, messages=[{"role": "user", "content": [result]}])
    assert "Error: no lamp" in backend.prompts[0]


async def test_an_end_token_inside_the_arguments_is_no_finished_call(real_model):
    backend = Scripted(real_model, '<tool_call>{"name": "f", "arguments": {"a": <|im_end|>')
    async with serving(real_model, backend) as api:
        reply = await api.post(CHAT, messages=HI, tools=[{"function": {"name": "f"}}])
    assert reply["choices"][0]["finish_reason"] == "stop"
