import asyncio
import json
import socket
import threading
from collections import Counter
from urllib.parse import urlsplit

import pytest

from tests.support.http import CHAT, COMPLETIONS, HI, serving, until
from tests.support.scripted import Scripted


class Gated(Scripted):
    def __init__(self, model):
        super().__init__(model, "a", max_num_seqs=1)
        self.gate = asyncio.Event()

    async def step(self, batch, slots):
        await self.gate.wait()
        return await super().step(batch, slots)


async def attempt(api, prompt="a", key=None, **body):
    headers = {"Authorization": f"Bearer {key}"} if key else None
    async with api.session.post(
        COMPLETIONS, json={"prompt": prompt, "max_tokens": 1, **body}, headers=headers
    ) as response:
        assert ("Retry-After" in response.headers) == (response.status == 429)
        return response.status


async def line_up(api, requests):
    """Sends each request only once the one before it is in the engine, or has been refused."""
    tasks = []
    for body in requests:
        tasks.append(asyncio.create_task(attempt(api, **body)))
        await until(
            lambda: len(api.scheduler.running) + len(api.scheduler.waiting) + sum(t.done() for t in tasks) >= len(tasks)
        )
    return tasks


async def test_a_burst_is_refused_at_once_beyond_the_queue(real_model):
    async with serving(real_model, backend := Gated(real_model), max_queue=4) as api:
        (running,) = await line_up(api, [{}])
        burst = [asyncio.create_task(attempt(api, stream=True)) for _ in range(50)]
        await until(lambda: sum(task.done() for task in burst) == 46)
        backend.gate.set()
        assert Counter(await asyncio.gather(running, *burst)) == {200: 5, 429: 46}
        assert await attempt(api, n=9) == 200


@pytest.mark.parametrize("identity", ["user", "key"])
async def test_priority_comes_first_and_then_callers_take_turns(real_model, identity):
    keys = ["a", "b"] if identity == "key" else []
    async with serving(real_model, backend := Gated(real_model), api_key=keys) as api:
        requests = [{"prompt": name, identity: name[0]} for name in ("a0", "a1", "a2", "a3", "b1", "b2")]
        tasks = await line_up(api, [*requests, {"prompt": "urgent", identity: "a", "priority": -1}])
        backend.gate.set()
        await asyncio.gather(*tasks)
    assert backend.prompts == ["a0", "urgent", "a1", "b1", "a2", "b2", "a3"]


async def test_a_full_queue_makes_room_for_a_modest_caller_or_an_urgent_request(real_model):
    async with serving(real_model, backend := Gated(real_model), max_queue=4) as api:
        tasks = await line_up(api, [{"user": "hog"}] * 6 + [{"user": "new"}, {"user": "hog", "priority": -1}])
        await until(lambda: sum(task.done() for task in tasks) == 3)
        backend.gate.set()
        assert await asyncio.gather(*tasks) == [200, 200, 200, 429, 429, 429, 200, 200]


@pytest.mark.parametrize("stream", [True, False])
async def test_a_reader_that_stalls_holds_nobody_up_and_is_dropped(real_model, stream):
    backend = Scripted(real_model, "-" * 64)
    body = json.dumps({"messages": HI, "stream": stream, "n": 4, "max_tokens": 3000, "logprobs": True}).encode()
    async with serving(real_model, backend, client_timeout=1) as api:
        with socket.socket() as stalled:
            stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            stalled.connect(("127.0.0.1", urlsplit(api.server.url).port))
            stalled.sendall(
                b"POST %b HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%b" % (CHAT.encode(), len(body), body)
            )
            await until(lambda: api.scheduler.running)
            assert await attempt(api) == 200
            await until(lambda: not api.server.state.open_requests, seconds=60)
            await until(lambda: not api.scheduler.running)


async def test_a_body_that_never_arrives_is_given_up_on(real_model):
    async with serving(real_model, Scripted(real_model, "a"), client_timeout=0.2) as api:
        reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(api.server.url).port)
        writer.write(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 99\r\n\r\n{")
        assert b" 408 " in await reader.readline()
        writer.close()


async def test_huge_prompts_being_tokenized_hold_up_no_other_request(real_model):
    async with serving(real_model, Scripted(real_model, "a")) as api:
        tokenizer, held, release = api.server.state.model.text.tokenizer, [], threading.Event()
        prompt = tokenizer.prompt

        def slowly(text, **options):
            if len(text) > 1000:
                held.append(text)
                release.wait(30)
            return prompt(text, **options)

        tokenizer.prompt = slowly
        huge = [asyncio.create_task(attempt(api, "cat " * 100_000)) for _ in range(4)]
        await until(lambda: len(held) == 2)
        assert (await attempt(api), any(task.done() for task in huge)) == (200, False)
        release.set()
        assert await asyncio.gather(*huge) == [400] * 4
