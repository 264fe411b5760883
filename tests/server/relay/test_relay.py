"""The relay's routes, keys, bounds and errors."""

import asyncio
import gzip
import io
import json
import math
import socket
from contextlib import asynccontextmanager

import aiohttp
import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st
from openai.types.responses import ResponseStreamEvent

from slotserve.backends import BackendError
from slotserve.server.api.access import proof_of
from slotserve.server.api.bodies import JOURNAL_FIELD
from slotserve.server.api.journal import END, framed
from slotserve.server.flags import FlagError, read_relay
from slotserve.server.relay import whole
from slotserve.server.relay.stream import Splitter
from tests.server.relay.rig import cut_relay, relaying, upstream
from tests.server.relay.test_resuming import asking
from tests.support.http import CHAT, COMPLETIONS, HI, serving, until
from tests.support.scripted import Scripted
from tests.support.streams import GENERATING, MESSAGES, RESPONSES, events_of, folded_reply
from tests.support.strict import validated

OPENING = framed(b"origin")
EVENT, DONE = b'data: {"n":1}\n\n', b"data: [DONE]\n\n"


@asynccontextmanager
async def scripted(*answers, **settings):
    """A relay before a server that gives these answers in turn, and then the last for ever. Bytes are a stream."""
    seen = []

    async def handle(request):
        seen.append((request, await request.content.read()))
        answer = answers[min(len(seen), len(answers)) - 1]
        if isinstance(answer, tuple):
            return web.Response(status=answer[0], text=answer[1], headers={"Retry-After": "7", "Location": "/other"})
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(answer.removesuffix(b"..."))
        if answer.endswith(b"..."):
            await asyncio.Event().wait()
        return response

    async with upstream(handle) as url, relaying(url, **settings) as api:
        api.seen = seen
        yield api


def workers_error(status, code="some_code"):
    return status, json.dumps({"error": {"message": "no", "type": "any", "param": "top_p", "code": code}})


async def streamed(api, path=CHAT, **body):
    async with api.session.post(path, json={"stream": True, **body}) as response:
        assert response.status == 200, await response.text()
        return events_of(await response.text())


@given(
    st.lists(st.tuples(st.sampled_from([b"", EVENT, EVENT * 3, b'data: "\\n:journal x"\n\n']), st.text("01[]"))),
    st.lists(st.integers(1, 40), min_size=1),
)
def test_the_splitter_gives_an_event_exactly_when_its_entry_is_whole(runs, sizes):
    wire, ends = b"", []
    for events, entry in runs:
        wire += events + framed(entry.encode())
        ends.append(len(wire))
    splitter, position, sent, kept = Splitter(), 0, b"", []
    while position < len(wire):
        size = sizes[position % len(sizes)]
        events, entries = splitter.push(wire[position : position + size])
        position += size
        sent, kept = sent + b"".join(events), kept + entries
        whole_runs = runs[: sum(end <= position for end in ends)]
        assert (sent, kept) == (b"".join(run[0] for run in whole_runs), [run[1].encode() for run in whole_runs])


async def test_only_the_api_is_published():
    async with scripted((200, "{}")) as api:
        for path in ("/add_worker", "/workers", "/flush_cache", "/v1/load_lora_adapter", "/relayed/v1/rerank", "/"):
            await api.error(path, status=404)
        for path in ("/health", "/livez", "/metrics", "/version"):
            assert (await api.session.get(path)).status == 200
        assert not api.seen
        assert (await api.session.get("/v1/models/a%2F..%2F..%2F..%2Fworkers%3Fx?url=y")).status == 200
        await api.post("/rerank")
        assert [request.raw_path for request, _ in api.seen] == [
            "/v1/models/a%2F..%2F..%2F..%2Fworkers%3Fx",
            "/relayed/v1/rerank",
        ]


async def test_the_key_is_checked_first_and_only_chosen_headers_go_on():
    async with scripted((200, "{}"), api_key=["one", "two"]) as api:
        for headers in ({}, {"X-Api-Key": "three"}, {"baggage": proof_of("one")}):
            await api.error(CHAT, status=401, headers=headers)
        assert not api.seen
        extra = {"X-Session-Id": "s", "X-Prefiller-Host-Port": "a:1", "Cookie": "c=1", "baggage": "a=b"}
        await api.post(CHAT, headers={"Authorization": "Bearer no", "X-Api-Key": "two", "X-Request-Id": "r", **extra})
        sent = api.seen[0][0].headers
        assert (sent["Authorization"], sent["X-Session-Id"], sent["X-Request-Id"]) == ("Bearer two", "s", "r")
        assert {proof_of("two"), "a=b"} <= set(sent["baggage"].split(","))
        assert not {"X-Prefiller-Host-Port", "Cookie"} & set(sent)
        await api.post(CHAT, headers={"X-Api-Key": "two", "baggage": "a=" + "b" * 8150})


async def test_a_worker_takes_a_proof_only_of_its_own_keys_and_never_from_a_client(plain_model):
    async with (
        serving(plain_model, Scripted(plain_model, "a"), api_key=["one"]) as worker,
        relaying(worker.server.url) as api,
    ):
        await worker.post("/tokenize", prompt="a", headers={"Authorization": "Bearer ", "baggage": proof_of("one")})
        await worker.error("/tokenize", status=401, prompt="a", headers={"baggage": proof_of("two")})
        await api.post("/tokenize", prompt="a", headers={"X-Api-Key": "one"})
        await api.error("/tokenize", status=401, prompt="a", headers={"baggage": proof_of("one")})


@pytest.mark.parametrize("path", GENERATING)
async def test_a_refusal_reaches_the_client_as_the_worker_gave_it(plain_model, path):
    long = [{"role": "user", "content": "a " * 99}]
    async with (
        serving(plain_model, Scripted(plain_model, "a", max_model_len=64)) as worker,
        relaying(worker.server.url) as api,
    ):
        for fields in ({"top_p": 7}, {"model": "other"}, {"messages": long, "input": long, "prompt": "a " * 99}):
            answers = [await one.session.post(path, json=asking(path, **fields)) for one in (worker, api)]
            direct, relayed = [(answer.status, await answer.json()) for answer in answers]
            assert relayed == direct
            assert direct[0] in (400, 404)


async def test_a_body_goes_on_as_it_was_written():
    async with scripted((200, "{}")) as api:
        for body, headers in (
            (b'\xef\xbb\xbf {"b":1e400,"a":"\\u00e9"} \r\n', {}),
            (gzip.compress(b'{"b":1e400,"a":"\\u00e9"}'), {"Content-Encoding": "gzip"}),
        ):
            assert (await api.session.post(CHAT, data=body, headers=headers)).status == 200
            assert api.seen.pop()[1].startswith(b'{"b":1e400,"a":"\\u00e9",')
        for body in ({}, {JOURNAL_FIELD: "forged"}):
            await api.post(CHAT, **body)
            assert json.loads(api.seen.pop()[1]) == {JOURNAL_FIELD: ""}
        for body in (b"", b"[]", b"{", b'{"a":' * 10**5, b"\xff"):
            assert (await api.session.post(CHAT, data=body)).status == 400
        assert not api.seen


async def test_what_a_client_may_make_it_hold_is_bounded():
    async with scripted(OPENING + EVENT + framed(b"1") + b"...", max_body_bytes=2**20, max_held_bytes=2**20) as api:
        await api.error(CHAT, status=413, prompt="a" * 2**20)
        async with api.session.post(CHAT, json={"stream": True, "prompt": "a" * 600_000}):
            assert (await api.error(CHAT, status=429, prompt="a" * 600_000))["code"] == "bodies_full"


@pytest.mark.parametrize(
    ("answer", "is_asked_again"),
    [
        (workers_error(400), False),
        (workers_error(429), False),
        (workers_error(500), False),
        ((400, "the router's own words"), False),
        (workers_error(503), True),
        ((500, "Request failed"), True),
        ((502, ""), True),
        ((307, ""), True),
    ],
)
async def test_which_answers_are_final(answer, is_asked_again):
    async with scripted(answer, (200, "{}")) as api, api.session.post(CHAT, json={}) as response:
        assert response.status == (200 if is_asked_again else answer[0])
        assert [request.path for request, _ in api.seen] == [CHAT] * (1 + is_asked_again)
        if not is_asked_again:
            assert (await response.json())["error"]["message"] in ("no", answer[1])
            assert response.headers["Retry-After"] == "7"


async def test_a_request_that_was_handed_over_waits_for_room():
    async with scripted((502, ""), workers_error(429), (200, "{}")) as api:
        assert await api.post(CHAT) == {}


async def test_a_chat_that_the_router_cannot_read_goes_past_it():
    async with scripted((422, "unknown variant"), (200, "{}")) as api:
        await api.post(CHAT)
        assert [request.path for request, _ in api.seen] == [CHAT, f"/relayed{CHAT}"]


@pytest.mark.parametrize("refusal", [workers_error(404, code=None), workers_error(401)])
async def test_an_older_worker_is_asked_without_the_prefix(refusal):
    async with scripted(refusal, (200, "{}"), refusal) as api:
        await api.post("/v1/embeddings")
        await api.error("/v1/embeddings", status=refusal[0])
        assert [request.path for request, _ in api.seen] == ["/relayed/v1/embeddings", "/v1/embeddings"] * 2


async def test_a_stream_that_a_worker_refuses_is_not_led_back_to_it():
    """The router goes by a prompt's prefix, and a Service by the connection."""
    answers = (OPENING + EVENT + framed(b"1"), workers_error(409), workers_error(409), framed(b"") + DONE + framed(END))
    async with scripted(*answers) as api:
        assert await streamed(api) == [{"n": 1}, "[DONE]"]
        assert [request.path for request, _ in api.seen] == [CHAT] * 2 + [f"/relayed{CHAT}"] * 2
        assert len({request.protocol for request, _ in api.seen}) == 4


async def test_an_answer_that_is_slow_to_begin_is_given_longer():
    async def prefill(request):
        await asyncio.sleep(0.5)
        return web.Response(body=OPENING + EVENT + DONE + framed(END))

    async with upstream(prefill) as url, relaying(url, silence_timeout=0.4) as api:
        assert await streamed(api) == [{"n": 1}, "[DONE]"]


async def test_a_paused_worker_that_takes_no_body_is_given_up():
    with socket.create_server(("127.0.0.1", 0)) as paused:
        paused.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        async with relaying(f"http://127.0.0.1:{paused.getsockname()[1]}", silence_timeout=0.01) as api:
            body = io.BytesIO(b'{"stream":true,"prompt":"%b"}' % (b"a" * 7 * 2**20))
            async with api.session.post(CHAT, data=body) as response:
                assert "no worker answered the request in 5 tries" in await response.text()


async def test_a_break_after_the_last_event_needs_no_other_worker():
    last = b'event: message_stop\ndata: {"type":"message_stop"}\n\n'
    async with scripted(OPENING + last + framed(b"1"), max_resumes=0) as api:
        assert await streamed(api, MESSAGES) == [{"type": "message_stop"}]


async def test_the_wait_for_a_worker_is_bounded(closed_port):
    async with scripted((500, "Request failed for url (http://127.0.0.1:9/v1)"), retry_timeout=0.05) as api:
        error = await api.error(CHAT, status=503, stream=True)
        assert (error["code"], error["message"].endswith("failed for url (a worker)")) == ("reply_lost", True)
    async with relaying(f"http://127.0.0.1:{closed_port}", retry_timeout=0) as api:
        assert "cannot connect" in (await api.error(CHAT, status=503))["message"]


async def test_a_silent_worker_a_full_one_and_an_older_one_are_passed_over():
    first = OPENING + EVENT + framed(b"1") + b'data: {"unsaid":1}\n\n...'
    last = framed(b"") + EVENT + framed(b"2") + DONE + framed(END)
    async with scripted(first, workers_error(429), EVENT * 5 + DONE, last, silence_timeout=3) as api:
        assert await streamed(api) == [{"n": 1}, {"n": 1}, "[DONE]"]
        assert json.loads(api.seen[-1][1])[JOURNAL_FIELD] == "origin 1"


async def test_a_stream_with_no_journal_is_passed_on_and_never_asked_for_twice():
    async with scripted(b'data: {"n', EVENT + DONE, EVENT + b'data: {"n') as api:
        assert await streamed(api) == [{"n": 1}, "[DONE]"]
        event, error = await streamed(api)
        assert (event, "keeps no journal" in error["error"]["message"]) == ({"n": 1}, True)
        assert len(api.seen) == 3


async def test_a_journal_over_the_limit_ends_only_a_stream_that_breaks():
    start = OPENING + EVENT + framed(b"1" * 999)
    async with scripted(start + DONE + framed(END), start, max_body_bytes=999) as api:
        assert await streamed(api) == [{"n": 1}, "[DONE]"]
        assert "over the limit of 999 bytes" in (await streamed(api))[-1]["error"]["message"]


@pytest.mark.parametrize("path", GENERATING)
async def test_too_many_breaks_end_in_the_routes_own_error_event(plain_model, path):
    backend = Scripted(plain_model, "abc", delay=0.005)
    async with serving(plain_model, backend) as worker, cut_relay(worker, max_resumes=2) as api:
        api.cutter.cut = lambda: (2, 9)
        *events, last = await streamed(api, path, **asking(path))
        assert "broke off 3 times" in last["error"]["message"]
        assert (len(api.cutter.bodies), len(events) > 1) == (3, True)
        assert last.get("type") == (None if path in (CHAT, COMPLETIONS) else "error")
        if path == RESPONSES:
            assert [event["sequence_number"] for event in (*events, last)] == list(range(len(events) + 1))
            failed = validated(ResponseStreamEvent, events[-1])
            assert (failed.response.id, failed.response.status) == (events[0]["response"]["id"], "failed")
        metrics = await (await api.session.get("/metrics")).text()
        assert 'slotserve:relay_retries_total{cause="broken"} 2.0\n' in metrics
        assert "slotserve:relay_lost_total 1.0\n" in metrics


async def test_a_step_that_fails_is_final_and_a_backend_that_dies_is_not(plain_model):
    class Failing(Scripted):
        async def step(self, batch, slots):
            if len(self.rows) and slots.length[batch.slots[0]] > self.rows[-1].length + 5:
                raise self.error
            return await super().step(batch, slots)

    backend = Failing(plain_model, "abc", delay=0.005)
    async with (
        serving(plain_model, backend) as one,
        serving(plain_model, Scripted(plain_model, "abc")) as other,
        cut_relay(one, one, other) as api,
    ):
        backend.error = RuntimeError()
        assert "the backend raised" in (await streamed(api, MESSAGES, **asking(MESSAGES)))[-1]["error"]["message"]
        backend.error = BackendError("the device fell off")
        expected = await folded_reply(other.session, CHAT, asking(CHAT))
        assert await folded_reply(api.session, CHAT, asking(CHAT)) == expected


async def test_a_client_that_leaves_frees_its_slot(plain_model):
    backend = Scripted(plain_model, "abc", delay=0.01)
    async with serving(plain_model, backend) as worker, relaying(worker.server.url) as api:
        async with api.session.post(CHAT, json={"messages": HI, "stream": True}) as response:
            await response.content.readline()
        await until(lambda: not worker.scheduler.running)
        assert len(backend.rows) == 1


async def test_a_relay_that_stops_tells_its_streams():
    async with (
        scripted(OPENING + EVENT + framed(b"1") + b"...", drain_timeout=0) as api,
        api.session.post(CHAT, json={"stream": True}) as response,
    ):
        await api.server.drain()
        assert (await api.session.get("/health")).status == 503
        await api.error(CHAT, status=503)
        await api.server.__aexit__()
        assert "shutting down" in events_of(await response.text())[-1]["error"]["message"]


async def test_a_whole_reply_too_long_to_hold_is_never_passed_off_as_whole(plain_model, monkeypatch):
    monkeypatch.setattr(whole, "MAX_HELD_BYTES", 10)
    async with serving(plain_model, Scripted(plain_model, "abc")) as worker, cut_relay(worker) as api:
        body = asking(CHAT, stream=False, stream_options=None)
        api.cutter.cut = iter([(math.inf, 0), (0, 99)]).__next__
        assert (await api.post(CHAT, **body))["usage"]["completion_tokens"] == 40
        with pytest.raises(aiohttp.ClientError):
            await api.post(CHAT, **body)


def test_flags_win_over_variables_and_bad_ones_are_named():
    variables = {"SLOTSERVE_UPSTREAM": "http://a", "SLOTSERVE_PORT": "1", "SLOTSERVE_API_KEY": "x y"}
    settings = read_relay([], variables, "relay")
    assert (settings.upstream, settings.port, settings.api_key) == ("http://a", 1, ("x", "y"))
    settings = read_relay(["--api-key", "z", "http://[::1]:8/v1/", "--port", "2"], variables, "relay")
    assert (settings.upstream, settings.port, settings.api_key) == ("http://[::1]:8/v1/", 2, ("z",))
    for words, named in (([], "URL"), (["router:8000"], "must be a URL"), (["http://a", "--port=x"], "port")):
        with pytest.raises(FlagError, match=named):
            read_relay(words, {}, "relay")
