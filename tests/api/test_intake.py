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
from slotserve.server.api.completions import CompletionBody
from tests.support.http import COMPLETIONS, raw_connection, serving, until
from tests.support.plain import save_plain_adapter
from tests.support.scripted import Scripted

MIB = 2**20


def body(size, **fields):
    return json.dumps({"prompt": "a", "max_tokens": 1, "padding": " " * size, **fields}).encode()


def head(length, *lines):
    return "\r\n".join(
        [f"POST {COMPLETIONS} HTTP/1.1", "Host: x", f"Content-Length: {length}", *lines, "", ""]
    ).encode()


async def status(api, data, **headers):
    async with api.session.post(COMPLETIONS, data=io.BytesIO(data), headers=headers) as response:
        await response.read()
        return response.status


@pytest.fixture
def small_budgets(monkeypatch):
    monkeypatch.setattr(intake, "MIN_RAW_BYTES", 0)
    monkeypatch.setattr(intake, "MIN_DECODED_BYTES", 0)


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


async def test_unfinished_bodies_share_a_budget_and_give_way(plain_model, small_budgets):
    async with serving(plain_model, Scripted(plain_model, "a"), max_body_bytes=MIB) as api, AsyncExitStack() as stack:
        raw, readers = api.server.state.intake.raw, []
        for count in range(1, 21):
            reader, writer = await stack.enter_async_context(raw_connection(api))
            writer.write(head(MIB) + bytes(MIB - 1))
            readers.append(reader)
            if count > 6:
                assert b" 429 " in await asyncio.wait_for(readers[count - 7].readline(), 20)
            await until(lambda count=count: raw.used == min(count, 6) * (MIB - 1))
        assert await status(api, body(MIB - 100)) == 200
        await stack.aclose()
        await until(lambda: raw.used == 0)


async def test_whole_bodies_wait_for_room_and_short_ones_do_not(plain_model, small_budgets):
    backend = Scripted(plain_model, "a", delay=0.01)
    async with serving(plain_model, backend, max_body_bytes=MIB) as api:
        decoded, endless = api.server.state.intake.decoded, body(MIB - 1000, max_tokens=8000, stream=True)
        streams = [await api.session.post(COMPLETIONS, data=io.BytesIO(endless)) for _ in range(3)]
        waiting = [asyncio.create_task(status(api, body(MIB - 1000))) for _ in range(3)]
        await until(lambda: api.server.state.intake.raw.used > 2.9 * MIB)
        assert await status(api, body(1000)) == 200
        assert decoded.used <= decoded.limit
        assert not any(task.done() for task in waiting)
        streams[0].close()
        assert await asyncio.gather(*waiting) == [200] * 3
        for stream in streams:
            stream.close()
        await until(lambda: decoded.used == 0)


async def test_a_body_that_finds_no_room_in_time_is_told_to_retry(plain_model, small_budgets):
    async with serving(plain_model, Scripted(plain_model, "a"), max_body_bytes=MIB, client_timeout=1) as api:
        for budget in (api.server.state.intake.raw, api.server.state.intake.decoded):
            budget.used += budget.limit
            async with api.session.post(COMPLETIONS, data=body(100_000)) as response:
                assert (response.status, response.headers["Retry-After"]) == (429, "1")
            budget.free(budget.limit)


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
                await until(lambda: api.server.state.intake.raw.used == len(data) - 1)
            await until(lambda: not api.server.state.open_requests)

        await send_and_abandon()
        gc.disable()
        tracemalloc.start()
        try:
            for _ in range(6):
                await send_and_abandon()
            assert tracemalloc.get_traced_memory()[0] < 2 * MIB
        finally:
            tracemalloc.stop()
            gc.enable()


async def test_an_adapter_that_is_unloaded_while_a_body_is_read_is_not_replaced_by_the_base_model(
    plain_model, tmp_path, monkeypatch
):
    async with serving(plain_model, lora_modules=[f"a={save_plain_adapter(tmp_path, plain_model)}"], threads=1) as api:
        to_request = CompletionBody.to_request

        def unloading(self):
            api.server.state.service.adapters.by_name.clear()
            return to_request(self)

        monkeypatch.setattr(CompletionBody, "to_request", unloading)
        assert await status(api, body(100_000, model="a")) == 404
