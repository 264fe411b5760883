"""A stream is never silent for long. The backend waits for the test, so nothing here depends on timing."""

import asyncio
import json

import anthropic
import openai
import pytest
from openai.types.responses import ResponseStreamEvent

from slotserve.backends import SlotResult
from slotserve.server.api import sse
from slotserve.server.api.replies import StallGuard
from slotserve.server.service import Model
from tests.support.http import CHAT, COMPLETIONS, HI, serving
from tests.support.scripted import Scripted, call_text
from tests.support.strict import validated

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
BODIES = {
    CHAT: {"messages": HI},
    COMPLETIONS: {"prompt": "Hi"},
    RESPONSES: {"input": "Hi"},
    MESSAGES: {"messages": HI, "max_tokens": 9},
}


class Gated(Scripted):
    """Takes a step only while its gate is open. It shuts the gate itself after `pause_after` steps."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.gate, self.pause_after, self.error = asyncio.Event(), -1, None

    async def step(self, batch, slots):
        await self.gate.wait()
        self.pause_after -= 1
        if self.pause_after == 0:
            self.gate.clear()
        results = await super().step(batch, slots)
        return [SlotResult(result.slot, error=self.error) for result in results] if self.error else results


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(sse, "MAX_SILENCE", 0.02)


async def with_pings(api, backend, path, **body):
    """A stream's text. The gate opens once three pings have come while it was shut."""
    async with api.session.post(path, json={**body, "stream": True}) as response:
        assert response.status == 200
        text, pings = "", 0
        async for line in response.content:
            text += line.decode()
            pings += line in (b": keep-alive\n", b"event: ping\n") and not backend.gate.is_set()
            if pings == 3:
                backend.gate.set()
    assert pings >= 3
    return text


async def test_a_slow_first_token_brings_headers_and_pings(real_model, impatient):
    async with serving(real_model, backend := Gated(real_model, "Yes<|im_end|>")) as api:
        for path, body in BODIES.items():
            backend.gate.clear()
            assert '"Yes"' in await with_pings(api, backend, path, **body)


async def test_a_long_keep_alive_is_not_cut_short_when_the_wait_ends(plain_model, impatient, monkeypatch):
    admit, write, writing = Model.admit, StallGuard.write, asyncio.Event()

    async def admit_late(model, request):
        admitted = await admit(model, request)
        writing.clear()
        await writing.wait()
        return admitted

    async def write_slowly(guard, response, data):
        await write(guard, response, data)
        if not data.endswith(b"\n\n"):
            writing.set()
            await asyncio.sleep(0.01)

    monkeypatch.setattr(Model, "admit", admit_late)
    monkeypatch.setattr(StallGuard, "write", write_slowly)
    async with serving(plain_model, Scripted(plain_model, "a")) as api:
        events = await api.named_events(RESPONSES, input="Hi", max_output_tokens=1, metadata={"a": "b" * 70_000})
    assert [event["sequence_number"] for event in events] == list(range(len(events)))


async def test_so_does_a_wait_to_be_tokenized_and_a_late_refusal_is_an_event(real_model, impatient, monkeypatch):
    admit = Model.admit

    async def admit_late(model, request):
        await backend.gate.wait()
        return await admit(model, request)

    monkeypatch.setattr(Model, "admit", admit_late)
    long = [{"role": "user", "content": "a " * 99}]
    async with serving(real_model, backend := Gated(real_model, "Yes<|im_end|>", max_model_len=64)) as api:
        for path, body in BODIES.items():
            backend.gate.clear()
            assert '"Yes"' in await with_pings(api, backend, path, **body)
        for path, body, words in [
            (CHAT, {"messages": long}, '"code":"context_length_exceeded"'),
            (RESPONSES, {"input": long}, '"status":"failed","error":{"code":"context_length_exceeded"'),
            (MESSAGES, {"messages": long, "max_tokens": 9}, "prompt is too long"),
        ]:
            backend.gate.clear()
            assert words in await with_pings(api, backend, path, **body)


async def test_so_does_a_call_that_is_held_back(real_model, impatient):
    backend = Gated(real_model, call_text("patch", input="+ " * 30) + "<|im_end|>")
    backend.pause_after = 30
    backend.gate.set()
    async with serving(real_model, backend) as api:
        text = await with_pings(api, backend, RESPONSES, input="Hi", tools=[{"type": "custom", "name": "patch"}])
    events = [json.loads(line[5:]) for line in text.splitlines() if line.startswith("data:")]
    events = [validated(ResponseStreamEvent, event, {"status"}) for event in events]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    kinds = [event.type for event in events]
    assert (kinds.count("response.created"), kinds.count("response.in_progress") >= 3) == (1, True)
    assert events[-1].response.output[0].input == "+ " * 30


async def test_the_official_clients_read_past_pings(real_model, impatient):
    async with (
        serving(real_model, backend := Gated(real_model, "Yes<|im_end|>"), served_model_name="m") as api,
        openai.AsyncOpenAI(base_url=f"{api.server.url}/v1", api_key="none", max_retries=0) as client,
        anthropic.AsyncAnthropic(base_url=api.server.url, api_key="none", max_retries=0) as claude,
        client.chat.completions.stream(model="m", messages=HI) as chat,
        client.responses.stream(model="m", input="Hi") as response,
        claude.messages.stream(model="m", messages=HI, max_tokens=9) as message,
    ):
        backend.gate.set()  # each has its headers, and so has had a ping
        assert (await chat.get_final_completion()).choices[0].message.content == "Yes"
        assert (await response.get_final_response()).output_text == "Yes"
        assert await message.get_final_text() == "Yes"


async def test_a_failure_has_its_status_before_the_first_ping_and_is_an_event_after(real_model, monkeypatch):
    async with serving(real_model, backend := Gated(real_model, "a")) as api:
        backend.error = "bad luck"
        for path, body in BODIES.items():
            monkeypatch.setattr(sse, "MAX_SILENCE", 1e6)
            backend.gate.set()
            await api.post(path, status=500, stream=True, **body)
            monkeypatch.setattr(sse, "MAX_SILENCE", 0.02)
            backend.gate.clear()
            last = (await with_pings(api, backend, path, **body)).strip().splitlines()[-1]
            assert "bad luck" in json.loads(last.removeprefix("data: "))["error"]["message"]
