"""Requests that could crash, stall or swamp the server, were they let through."""

import asyncio
import threading
from urllib.parse import urlsplit

import pytest

from slotserve.backends.interface import GENERATION
from slotserve.server.api import listener
from slotserve.server.service import checks
from slotserve.server.service.admission import Admission, OverloadedError
from slotserve.server.text.json_reader import MAX_CONTAINERS
from tests.support.http import CHAT, COMPLETIONS, HI, serving
from tests.support.scripted import Scripted


def chain(links, nesting=0):
    def link(index):
        schema = {"$ref": f"#/$defs/{index}"}
        for _ in range(nesting):
            schema = {"allOf": [schema]}
        return schema

    return {**link(0), "$defs": {**{str(i): link(i + 1) for i in range(links)}, str(links): {"type": "object"}}}


async def test_costly_grammars_are_refused_and_deep_ones_do_not_overflow_the_stack(api):
    tool = {"function": {"name": "f", "parameters": {"anyOf": [{"$ref": "#"}] * 401}, "strict": True}}
    for fields, problem in [
        ({"guided_json": chain(4000)}, "400 $refs"),
        ({"tools": [tool]}, "400 $refs"),
        ({"guided_regex": "a?" * 30_000}, "4096 characters"),
        ({"guided_json": {"items": {"pattern": "a?" * 30_000}}}, "4096 characters"),
        ({"guided_json": {"patternProperties": {"a?" * 30_000: {}}}}, "4096 characters"),
        ({"guided_json": {"properties": dict.fromkeys(map(str, range(5001)), True)}}, "5000 properties"),
        ({"guided_regex": "(" * 2000 + "a" + ")" * 2000}, "cannot be enforced"),
    ]:
        assert problem in (await api.error(CHAT, messages=HI, **fields))["message"]
    await api.post(CHAT, messages=HI, max_tokens=1, guided_choice=[f"option {i}" for i in range(1000)])
    async with api.session.post(CHAT, json={"messages": HI, "max_tokens": 1, "guided_json": chain(390, 25)}) as deep:
        assert deep.status in (200, 400)
    await api.post(CHAT, messages=HI, max_tokens=1)


async def test_a_grammar_that_fails_midway_is_the_callers_fault(tiny_model):
    cycle = {"$defs": {"a": {"$ref": "#/$defs/a"}}, "properties": {"x": {"$ref": "#/$defs/a"}}, "required": ["x"]}
    async with serving(tiny_model) as api:
        error = await api.error(
            CHAT, messages=HI, max_tokens=200, temperature=0, guided_json={**cycle, "type": "object"}
        )
        assert "could not be followed" in error["message"]
        body = {"messages": HI, "guided_regex": "[0-9]{3}"}
        assert (await api.error(CHAT, **body, stop_token_ids=[33]))["param"] == "stop_token_ids"
        await api.post(CHAT, **body, stop_token_ids=[2])


async def test_slow_preparation_holds_up_only_its_own_kind_on_daemon_threads(real_model, monkeypatch):
    threads = []

    def render(conversation, max_length):
        threads.append((threading.current_thread().name, threading.current_thread().daemon))
        return "Hi"

    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "x" * 20_000}}]}
    async with serving(real_model, Scripted(real_model, "a", capabilities=GENERATION)) as api:
        monkeypatch.setattr(api.server.state.model.text.chat, "render", render)
        await api.post(CHAT, messages=HI, max_tokens=1)
        await api.post(CHAT, messages=[call], max_tokens=1)
        await api.post("/tokenize", messages=HI, chat_template_kwargs={"x": "x" * 20_000})
        await api.post(CHAT, messages=[{"role": "user", "content": "x" * 600_000}], max_tokens=1)
    assert threads == [(f"slotserve-{pool}-text", True) for pool in ("short", "medium", "medium", "long")]


async def test_counts_of_containers_messages_and_logprobs(real_model, monkeypatch):
    async with serving(real_model, Scripted(real_model, "a")) as api:
        assert "objects and arrays" in (await api.error(COMPLETIONS, prompt=[[]] * MAX_CONTAINERS))["message"]
        assert (await api.error(CHAT, messages=HI * 10_001))["param"] == "messages"
        assert (await api.error("/v1/responses", input=HI * 10_001))["param"] == "input"
        scored = {"messages": HI, "logprobs": True, "top_logprobs": 20}
        assert (await api.error(CHAT, **scored, n=128, max_tokens=8000))["param"] == "logprobs"
        echoed = {"prompt": [[5] * 1000] * 128, "echo": True, "logprobs": 20, "max_tokens": 0}
        assert (await api.error(COMPLETIONS, **echoed))["param"] == "logprobs"
        monkeypatch.setattr(checks, "MAX_LOGPROB_ENTRIES", 21 * 5)
        assert (await api.post(CHAT, **scored))["usage"]["completion_tokens"] == 5


def test_a_stronger_claim_gets_past_tickets_that_cannot_be_displaced_but_only_so_far():
    admission = Admission(4)
    with admission.place(0, "hog", 8):
        with pytest.raises(OverloadedError), admission.place(0, "hog", 1):
            pass
        with admission.place(-1, "urgent", 2), admission.place(0, "modest", 2), pytest.raises(OverloadedError):
            admission.place(-2, "late", 1).__enter__()


async def test_headers_that_never_finish_lose_their_connection(real_model, monkeypatch):
    monkeypatch.setattr(listener, "_KEEP_ALIVE_SECONDS", 0)
    async with serving(real_model, Scripted(real_model, "a"), client_timeout=0.2) as api:
        reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(api.server.url).port)
        writer.write(b"POST /tokenize HTTP/1.1\r\nHost:")
        assert await asyncio.wait_for(reader.read(), 20) == b""
        writer.close()
