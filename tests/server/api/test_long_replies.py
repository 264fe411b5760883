"""A long reply is made in small turns of the event loop, and is the same as if it were made at once."""

import asyncio
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slotserve.server.api import replies
from slotserve.server.api.replies import LazyArray, pieces_of
from slotserve.server.engine import packed
from slotserve.server.service import choice, reply
from tests.support.http import CHAT, COMPLETIONS, HI, serving
from tests.support.work import Meter

SEEDED = {"seed": 1, "temperature": 1}
FULL = {**SEEDED, "ignore_eos": True}
REQUESTS = [
    (CHAT, {"messages": HI, "n": 4, "max_tokens": 200, "logprobs": True, "top_logprobs": 20, **FULL}),
    (COMPLETIONS, {"prompt": list(range(9, 609)), "n": 3, "echo": True, "logprobs": 20, "max_tokens": 70, **FULL}),
    ("/v1/responses", {"input": "Hi", "max_output_tokens": 500, "top_logprobs": 20, **SEEDED}),
]
VALUES = st.recursive(st.integers(-9, 9) | st.text("\0a,[") | st.none(), lambda inner: st.lists(inner, max_size=5))


@given(VALUES, st.integers(1, 3))
def test_lazy_arrays_encode_as_lists(value, at_once):
    def lazy(item):
        return LazyArray(lazy, item, at_once=at_once) if isinstance(item, list) else item

    assert json.loads(b"".join(pieces_of({"a": lazy(value), "b": [lazy(value)]}))) == {"a": value, "b": [value]}


@given(st.integers(0, 200), st.integers(0, 200), st.data())
def test_a_packed_list_reads_as_a_list(first, second, data):
    items, source, whole = list(range(first + second)), packed.Packed(), packed.Packed()
    source.extend(items[:first])
    whole.extend(source)
    whole.extend(items[first:])
    part = data.draw(st.slices(len(items)))
    assert (list(whole), len(whole), whole[part], list(source)) == (items, len(items), items[part], items[:first])


async def most_lines_in_one_turn(meter, request):
    task, most = asyncio.create_task(request), 0
    while not task.done():
        before = meter.lines_on_the_loop
        await asyncio.sleep(0)
        most = max(most, meter.lines_on_the_loop - before)
    await task
    return most


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("path", "body"), REQUESTS, ids=[path for path, _ in REQUESTS])
async def test_no_turn_of_the_loop_grows_with_the_reply(plain_model, path, body, stream):
    async def request():
        async with api.session.post(path, json={**body, "stream": stream}) as response:
            assert len(await response.read()) > 500_000

    with Meter() as meter:
        async with serving(plain_model, threads=1) as api:
            meter.reset()
            assert await most_lines_in_one_turn(meter, request()) < 40_000 < meter.lines_on_the_loop / 3


@pytest.mark.parametrize(("path", "body"), REQUESTS, ids=[path for path, _ in REQUESTS])
async def test_portions_change_nothing(plain_model, monkeypatch, path, body):
    async def content():
        whole = await api.post(path, **body)
        return whole.get("choices") or whole["output"][0]["content"]

    async with serving(plain_model, threads=1) as api:
        in_portions = await content()
        for module, name in [(choice, "PORTION"), (reply, "PORTION"), (reply, "_FOLDED_AT_ONCE")]:
            monkeypatch.setattr(module, name, 10**9)
        monkeypatch.setattr(packed, "_RUN", 10**9)
        monkeypatch.setattr(replies, "CHUNK_BYTES", 10**9)
        assert await content() == in_portions


async def test_tokens_that_come_all_at_once_are_read_in_portions(plain_model, monkeypatch):
    beams = {"prompt": "Hi", "use_beam_search": True, "n": 2, "max_tokens": 60, "logprobs": 20, "ignore_eos": True}
    async with serving(plain_model, threads=1) as api:
        chunks = [chunk["choices"][0] for chunk in await api.stream(COMPLETIONS, **beams)]
        monkeypatch.setattr(choice, "PORTION", 10**9)
        whole = (await api.post(COMPLETIONS, **beams))["choices"]
    assert max(len(chunk["logprobs"]["tokens"]) for chunk in chunks) == 24
    for expected in whole:
        own = [chunk for chunk in chunks if chunk["index"] == expected["index"]]
        assert "".join(chunk["text"] for chunk in own) == expected["text"]
        assert [chunk["finish_reason"] for chunk in own] == [None, None, "length"]
        assert own[-1]["cumulative_logprob"] == expected["cumulative_logprob"]


async def test_an_echo_is_detokenized_once_and_off_the_loop(plain_model):
    with Meter() as meter:
        async with serving(plain_model, threads=1) as api:
            prompt = (await api.post("/tokenize", prompt="é" * 450))["tokens"]
            meter.reset()
            whole = await api.post(COMPLETIONS, prompt=prompt, n=32, echo=True, max_tokens=0)
    assert [one["text"] for one in whole["choices"]] == ["é" * 450] * 32
    assert 900 <= meter.calls["push"] < 1000
