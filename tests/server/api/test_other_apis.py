"""/v1/responses and /v1/messages through their official clients, and the strict shape of every reply."""

import json
from contextlib import asynccontextmanager

import anthropic
import jsonschema
import openai
import pytest
from openai.types import Completion, CompletionChoice
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from slotserve.backends import SlotResult
from tests.support.checkpoints import REAL_MODEL
from tests.support.http import CHAT, COMPLETIONS, HI, serving
from tests.support.scripted import Scripted
from tests.support.strict import validated
from tests.support.templates import THINKING, text_files_with

SCHEMA = {
    "type": "object",
    "properties": {"on": {"type": "boolean"}},
    "required": ["on"],
    "additionalProperties": False,
}
FUNCTION = {"type": "function", "name": "set_light", "parameters": SCHEMA, "strict": False}
TOOL = {"name": "set_light", "input_schema": SCHEMA}
SCRIPT = (
    '<think>Dark.</think>One moment.<tool_call>{"name": "set_light", "arguments": {"on": true}}</tool_call><|im_end|>'
)


@pytest.fixture
def claude(real_server):
    with anthropic.Anthropic(base_url=real_server.url, api_key="none", max_retries=0) as client:
        yield client


@asynccontextmanager
async def scripted(folder, backend):
    async with (
        serving(folder, backend, served_model_name="m", api_key=["key"]) as api,
        openai.AsyncOpenAI(base_url=f"{api.server.url}/v1", api_key="key", max_retries=0) as client,
        anthropic.AsyncAnthropic(base_url=api.server.url, api_key="key", max_retries=0) as claude,
    ):
        api.session.headers["Authorization"] = "Bearer key"
        yield api, client, claude


@pytest.fixture
def thinker(tmp_path, real_model):
    return text_files_with(tmp_path, real_model, THINKING)


async def test_chat_and_completions_validate_strictly(api):
    body = {"n": 2, "max_tokens": 3, "stream_options": {"include_usage": True}}
    chat = {**body, "messages": HI, "logprobs": True, "top_logprobs": 2}
    validated(ChatCompletion, await api.post(CHAT, **chat))
    for chunk in await api.stream(CHAT, **chat):
        validated(ChatCompletionChunk, chunk)
    validated(Completion, await api.post(COMPLETIONS, **body, prompt="Hi", logprobs=2))
    for chunk in await api.stream(COMPLETIONS, **body, prompt="Hi", logprobs=2):
        # The package has no type for a chunk here, and so none that allows the null that OpenAI itself sends.
        choices = [{**choice, "finish_reason": choice["finish_reason"] or "stop"} for choice in chunk["choices"]]
        assert all(
            isinstance(choice, CompletionChoice)
            for choice in validated(Completion, chunk | {"choices": choices}).choices
        )


def test_all_three_apis_give_the_same_reply(client, claude):
    system, common = "Answer in one word.", {"model": REAL_MODEL, "extra_body": {"temperature": 0}}
    chat = client.chat.completions.create(**common, messages=[{"role": "system", "content": system}, *HI], max_tokens=6)
    response = client.responses.create(**common, instructions=system, input="Hi", max_output_tokens=6)
    message = claude.messages.create(**common, system=system, messages=HI, max_tokens=6)
    assert chat.choices[0].message.content == response.output_text == message.content[0].text
    counted = claude.messages.count_tokens(model=REAL_MODEL, system=system, messages=HI).input_tokens
    assert chat.usage.prompt_tokens == response.usage.input_tokens == counted
    assert message.usage.input_tokens + message.usage.cache_read_input_tokens == counted


async def test_responses_with_reasoning_text_and_a_call(thinker):
    body = {"model": "m", "input": "Light on", "tools": [FUNCTION], "include": ["message.output_text.logprobs"]}
    async with scripted(thinker, backend := Scripted(thinker, SCRIPT)) as (api, client, _):
        whole = validated(Response, await api.post("/v1/responses", **body))
        events = [
            validated(ResponseStreamEvent, event, {"bytes", "name"})
            for event in await api.named_events("/v1/responses", **body)
        ]
        async with client.responses.stream(**body) as stream:
            final = await stream.get_final_response()
        result = {"type": "function_call_output", "call_id": whole.output[2].call_id, "output": "lamp is lit"}
        await client.responses.create(model="m", input=[*HI, *whole.output, result], tools=[FUNCTION])
        cut = await client.responses.create(**body, max_output_tokens=2)
        assert (await api.error("/v1/responses", **body, previous_response_id="resp_1"))[
            "param"
        ] == "previous_response_id"
    assert [event.sequence_number for event in events] == list(range(len(events)))
    for response in (whole, events[-1].response, final):
        thought, _, call = response.output
        assert (thought.content[0].text, response.output_text, call.arguments) == (
            "Dark.",
            "One moment.",
            '{"on": true}',
        )
    assert 'One moment.<tool_call>{"name": "set_light", "arguments": {"on": true}}' in backend.prompts[3]
    assert "lamp is lit" in backend.prompts[3]
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")


async def test_messages_with_thinking_text_and_a_call(thinker):
    body = {"model": "m", "messages": HI, "tools": [TOOL], "max_tokens": 99}
    async with scripted(thinker, backend := Scripted(thinker, SCRIPT)) as (api, _, claude):
        whole = validated(anthropic.types.Message, await api.post("/v1/messages", **body))
        for event in await api.named_events("/v1/messages", **body):
            validated(anthropic.types.RawMessageStreamEvent, event)
        async with claude.messages.stream(**body) as stream:
            final = await stream.get_final_message()
        result = {"type": "tool_result", "tool_use_id": whole.content[2].id, "content": "lamp is lit"}
        turns = [*HI, {"role": "assistant", "content": whole.content}, {"role": "user", "content": [result]}]
        stopped = await claude.messages.create(**body | {"messages": turns}, stop_sequences=["moment"])
        await claude.messages.create(**body | {"messages": [*HI, {"role": "assistant", "content": "Well,"}]})
        with pytest.raises(anthropic.BadRequestError) as refusal:
            await claude.messages.create(**body | {"max_tokens": -1})
    for message in (whole, final):
        thought, text, call = message.content
        assert (thought.thinking, text.text, call.input, message.stop_reason) == (
            "Dark.",
            "One moment.",
            {"on": True},
            "tool_use",
        )
    assert "lamp is lit" in backend.prompts[3]
    assert backend.prompts[4].endswith("assistant\nWell,")
    assert (stopped.stop_reason, stopped.stop_sequence, stopped.content[1].text) == ("stop_sequence", "moment", "One ")
    validated(anthropic.types.ErrorResponse, refusal.value.body)


def test_both_enforce_formats_and_forced_calls(client, claude):
    text = {"format": {"type": "json_schema", "name": "x", "schema": SCHEMA}}
    jsonschema.validate(
        json.loads(client.responses.create(model=REAL_MODEL, input="Hi", text=text).output_text), SCHEMA
    )
    forced = {"type": "tool", "name": "set_light"}
    message = claude.messages.create(model=REAL_MODEL, messages=HI, max_tokens=64, tools=[TOOL], tool_choice=forced)
    jsonschema.validate(message.content[0].input, SCHEMA)


async def test_a_failure_mid_stream_raises_in_both_clients(real_model):
    class Fails(Scripted):
        async def step(self, batch, slots):
            results = await super().step(batch, slots)
            return results if len(batch.changed_slots) else [SlotResult(results[0].slot, error="bad luck")]

    async with scripted(real_model, Fails(real_model, "a", delay=0.01)) as (_, client, claude):
        stream = await client.responses.create(model="m", input="Hi", stream=True)
        with pytest.raises(openai.APIError, match="bad luck"):
            [event async for event in stream]
        stream = await claude.messages.create(model="m", messages=HI, max_tokens=9, stream=True)
        with pytest.raises(anthropic.APIError, match="bad luck"):
            [event async for event in stream]


async def test_tokenize_and_detokenize_agree_with_transformers(api, oracle):
    text, tokenizer = "Hé 🙂<|im_end|>", oracle[1]
    reply = await api.post("/tokenize", prompt=text, return_token_strs=True)
    assert (reply["tokens"], reply["token_strs"]) == (tokenizer(text).input_ids, tokenizer.tokenize(text))
    assert (await api.post("/detokenize", tokens=reply["tokens"]))["prompt"] == text
    expected = tokenizer.apply_chat_template(HI, add_generation_prompt=True).input_ids
    assert (await api.post("/tokenize", messages=HI))["tokens"] == expected
    assert (await api.post("/tokenize", prompt=""))["count"] == 0
    assert (await api.error("/detokenize", tokens=[-1]))["param"] == "tokens"
    await api.error("/tokenize")
