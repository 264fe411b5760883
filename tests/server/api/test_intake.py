"""Bodies on their way in: compressed, unfinished, many at once, and refused."""

import asyncio
import gc
import gzip
import io
import json
import tracemalloc
import zlib
from contextlib import AsyncExitStack

import pytest

from slotserve.server.api import intake
from slotserve.server.service.fields.completion import CompletionBody
from tests.support.http import CHAT, COMPLETIONS, raw_connection, serving, until
from tests.support.plain import save_plain_adapter
from tests.support.scripted import Scripted

MIB = 2**20


def body(size, **fields):
    return json.dumps({"prompt": "a", "max_tokens": 1, "padding": " " * size, **fields}).encode()


def head(length, *lines, path=COMPLETIONS):
    return "\r\n".join([f"POST {path} HTTP/1.1", "Host: x", f"Content-Length: {length}", *lines, "", ""]).encode()


async def status(api, data, **headers):
    async with api.session.post(COMPLETIONS, data=io.BytesIO(data), headers=headers) as response:
        await response.read()
        return response.status


@pytest.fixture
def inflated(monkeypatch):
    """The size of each piece that anything in this process inflates."""
    sizes, create = [], zlib.decompressobj

    class Noting:
        def __init__(self, *arguments, **options):
            self._inner = create(*arguments, **options)

        def decompress(self, *arguments):
            sizes.append(len(piece := self._inner.decompress(*arguments)))
            return piece

        def __getattr__(self, name):
            return getattr(self._inner, name)

    monkeypatch.setattr(zlib, "decompressobj", Noting)
    return sizes


async def test_compressed_bodies_are_read_and_damaged_ones_refused(plain_model):
    async with serving(plain_model, Scripted(plain_model, "a")) as api:
        for data in (body(10), body(MIB)):
            forms = [("gzip", gzip.compress(data)), ("deflate", zlib.compress(data))]
            for encoding, packed in [*forms, ("Deflate", zlib.compress(data)[2:-4])]:
                assert await status(api, packed, **{"Content-Encoding": encoding}) == 200
                for damaged in (packed[:-5], packed + b"more", data):
                    assert await status(api, damaged, **{"Content-Encoding": encoding}) == 400
        assert await status(api, body(10), **{"Content-Encoding": "identity"}) == 200
        assert await status(api, body(10), **{"Content-Encoding": "br"}) == 415


async def test_nothing_is_inflated_before_the_key_is_checked_or_past_the_limit(plain_model, inflated):
    bomb = gzip.compress(bytes(64 * MIB))
    async with serving(plain_model, Scripted(plain_model, "a"), api_key="key", max_body_bytes=MIB) as api:
        for key, expected, most in (("wrong", b" 401 ", 0), ("key", b" 413 ", 1.25 * MIB)):
            async with raw_connection(api) as (reader, writer):
                writer.write(head(len(bomb), "Content-Encoding: gzip", f"X-Api-Key: {key}") + bomb)
                writer.write(b"GET /livez HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n")
                replies = await reader.read()  # the second comes only once the first body has been dealt with
            assert (expected in replies, b" 200 " in replies) == (True, True)
            assert sum(inflated) <= most
    assert sum(inflated) > MIB


async def test_unfinished_bodies_share_a_budget_and_give_way(plain_model, monkeypatch):
    monkeypatch.setattr(intake, "_PACE_SECONDS", 0.2)
    async with serving(plain_model, Scripted(plain_model, "a")) as api, AsyncExitStack() as stack:
        raw, replies = api.server.state.intake.long.raw, []
        for _ in range(12):
            reader, writer = await stack.enter_async_context(raw_connection(api))
            writer.write(head(8 * MIB) + bytes(MIB))
            replies.append(asyncio.create_task(reader.readline()))
        await until(lambda: raw.waiting)
        assert raw.used == 32 * MIB
        assert [await status(api, body(size)) for size in (100, 100_000, MIB)] == [200] * 3
        await until(lambda: not raw.waiting)
        refused = [reply.result() for reply in replies if not reply.cancel()]
        assert len(refused) >= 4
        assert all(b" 429 " in line for line in refused)
        await stack.aclose()
        await until(lambda: raw.used == 0)


@pytest.mark.parametrize(("clients", "size"), [(300, 150_000), (12, 6 * MIB)])
async def test_a_burst_of_honest_bodies_waits_its_turn(plain_model, clients, size):
    data = body(size)
    async with serving(plain_model, Scripted(plain_model, "a")) as api:
        assert await asyncio.gather(*(status(api, data) for _ in range(clients))) == [200] * clients


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [CHAT, "/v1/messages", "/v1/responses"])
async def test_a_running_request_holds_neither_its_body_nor_room_for_it(plain_model, tmp_path, path, stream):
    (template := tmp_path / "own.jinja").write_text(
        "{# ipython #}{% for m in messages %}{{ m.content[:20] }}{% endfor %}{{ (tools | tojson)[:99] }}"
    )
    turns = [{"role": "user", "content": text} for text in ("x" * 2 * MIB, "Hi")]
    tool = {"name": "f", "input_schema": {"title": "x" * 2 * MIB}}
    fields = {
        CHAT: {"messages": turns, "tools": [{"function": {"name": "f", "parameters": tool["input_schema"]}}]},
        "/v1/messages": {"messages": turns, "tools": [tool], "max_tokens": 4000},
        "/v1/responses": {"input": turns},
    }
    data = json.dumps({**fields[path], "stream": stream}).encode()
    backend = Scripted(plain_model, "a", delay=0.01)
    async with serving(plain_model, backend, chat_template=template) as api, AsyncExitStack() as stack:
        gc.disable()
        tracemalloc.start()
        try:
            for count in (1, 2, 3):
                _, writer = await stack.enter_async_context(raw_connection(api))
                writer.write(head(len(data), path=path) + data)
                await until(lambda count=count: len(api.scheduler.running) == count)
            # The thread that prepared the last one drops it only after it has woken the loop.
            await until(lambda: tracemalloc.get_traced_memory()[0] < 2 * MIB, seconds=2)
            assert len(api.scheduler.running) == 3
        finally:
            tracemalloc.stop()
            gc.enable()
        assert [budget.used for budget in api.server.state.intake.long] == [0, 0]


async def test_a_body_that_finds_no_room_is_told_to_retry(plain_model):
    async with serving(plain_model, Scripted(plain_model, "a"), client_timeout=1) as api:
        budgets = api.server.state.intake
        echoed = {"input": "a", "max_output_tokens": 1, "metadata": {"a": "a" * 300_000}}
        for budget in (*budgets.medium, budgets.kept):
            with budget.claim(budget.limit):
                async with api.session.post("/v1/responses", json=echoed) as response:
                    assert (response.status, response.headers["Retry-After"]) == (429, "1")
                assert await status(api, body(100)) == 200
            assert (budget.used, budget.waiting) == (0, {})
        await api.post("/v1/responses", **echoed)


@pytest.mark.parametrize(
    "fields",
    [{}, {"n": "many"}, {"n": 0}, {"prompt": "a" * MIB}, {"prompt": "a" * MIB, "stream": True}, {"model": "other"}],
    ids=lambda fields: str(fields)[:20],
)
async def test_a_body_is_freed_without_the_collector(plain_model, fields):
    data = body(MIB, **fields)
    async with serving(plain_model, Scripted(plain_model, "a")) as api:

        async def send_and_abandon():
            async with raw_connection(api) as (reader, writer):
                writer.write(head(len(data)) + data)
                await reader.readline()
                writer.write(head(len(data)) + data[:-1])
                await until(lambda: api.server.state.intake.long.raw.used)
            await until(lambda: not api.server.state.open_requests)

        await send_and_abandon()
        gc.disable()
        tracemalloc.start()
        try:
            for _ in range(6):
                await send_and_abandon()
            # The thread that prepared the last one drops it only after it has woken the loop.
            await until(lambda: tracemalloc.get_traced_memory()[0] < 2 * MIB, seconds=2)
        finally:
            tracemalloc.stop()
            gc.enable()


async def test_an_adapter_that_is_unloaded_while_a_body_is_read_is_not_replaced_by_the_base_model(
    plain_model, tmp_path, monkeypatch
):
    async with serving(plain_model, lora_modules=[f"a={save_plain_adapter(tmp_path, plain_model)}"], threads=1) as api:
        to_request = CompletionBody.to_request

        def unloading(self):
            api.server.state.model.adapters.by_name.clear()
            return to_request(self)

        monkeypatch.setattr(CompletionBody, "to_request", unloading)
        assert await status(api, body(100_000, model="a")) == 404
