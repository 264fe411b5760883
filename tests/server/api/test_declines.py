"""How a worker that would miss its target time between tokens says so."""

import asyncio
import logging

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slotserve.server.api.declines import Returns
from slotserve.server.pace import OUTLOOK_KEY, REPORT_HEADER, Outlook, Report
from slotserve.server.service import Model
from tests.support.http import CHAT, COMPLETIONS, HI, serving, until
from tests.support.paced import BODIES, Clock, Paced

EXPLORES = {"baggage": f"user=1,{Outlook(explores=True).as_baggage()}"}
INSISTS = {"baggage": Outlook().as_baggage()}


@pytest.fixture
async def slow(plain_model, monkeypatch):
    async with serving(plain_model, Paced(plain_model, monkeypatch, 50), target_itl_ms=25) as api:
        yield api


async def test_each_generating_route_declines_before_it_prepares_anything(slow, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "slotserve")
    caplog.clear()
    with monkeypatch.context() as patch:
        patch.delattr(Model, "admit")
        for path, body in BODIES.items():
            for stream in (False, True):
                async with slow.session.post(path, json={**body, "stream": stream}, headers=EXPLORES) as response:
                    error = (await response.json())["error"]
                assert response.status == 529
                assert error.get("code", error["type"]) in ("too_slow", "overloaded_error")
                assert "25 ms" in error["message"]
                assert Report.decode(response.headers[REPORT_HEADER]).idle_pace == 50
    await until(lambda: not slow.server.state.open_requests)
    assert not caplog.records
    for path, body in BODIES.items():
        await slow.post(path, headers=INSISTS, **body)
    lines = (await (await slow.session.get("/metrics")).text()).splitlines()
    values = {line.partition("{")[0]: line.rpartition(" ")[2] for line in lines}
    assert float(values["slotserve:declined_requests_total"]) == 8
    assert float(values["slotserve:expected_itl_seconds"]) == pytest.approx(0.05)
    assert float(values["vllm:generation_tokens_total"]) == 25  # the probe is no request


async def test_what_has_no_time_between_tokens_is_never_declined(slow):
    await slow.post(CHAT, headers=EXPLORES, messages=HI, max_tokens=1)
    for path in (f"{CHAT}/render", "/tokenize", "/v1/messages/count_tokens"):
        await slow.post(path, headers=EXPLORES, messages=HI)
    await slow.post("/v1/embeddings", status=400, headers=EXPLORES, input="Hi")  # for the usual reason


async def test_with_no_relay_a_request_that_comes_back_is_taken(slow):
    assert (await slow.error(CHAT, status=429, **BODIES[CHAT]))["code"] == "too_slow"
    await asyncio.sleep(0.25)  # at the least
    await slow.post(CHAT, **BODIES[CHAT])
    await slow.error(COMPLETIONS, status=429, **BODIES[COMPLETIONS])
    for path in ("/v1/responses", "/v1/messages"):  # nobody would ask again
        await slow.post(path, **BODIES[path])


async def test_a_burst_gets_only_as_far_as_the_target_allows(plain_model, monkeypatch):
    device = Paced(plain_model, monkeypatch, 10, row_ms=4)
    async with serving(plain_model, device, target_itl_ms=25) as api:
        device.hold()
        bodies = [{"prompt": f"Hi {index}", "max_tokens": 3} for index in range(8)]
        posts = [asyncio.ensure_future(api.session.post(COMPLETIONS, json=body)) for body in bodies]
        await until(lambda: sum(post.done() for post in posts) == 5)
        await device.run_freely()
        assert sorted(response.status for response in await asyncio.gather(*posts)) == [200] * 3 + [429] * 5


async def test_with_no_target_nothing_is_measured_or_declined(plain_model, monkeypatch):
    device = Paced(plain_model, monkeypatch, 5000)
    async with serving(plain_model, device) as api:
        assert not device.rows
        async with api.session.post(CHAT, json=BODIES[CHAT], headers=EXPLORES) as response:
            assert response.status == 200
            assert REPORT_HEADER not in response.headers


async def test_a_real_model_is_measured_and_gives_the_same_text(plain_model):
    texts = []
    for target in (None, 0.01):
        async with serving(plain_model, target_itl_ms=target) as api:
            reply = await api.post(COMPLETIONS, headers=INSISTS, prompt="Hi", max_tokens=12, seed=1)
            texts.append(reply["choices"][0]["text"])
            if target:
                await api.post(COMPLETIONS, status=429, prompt="Hi")
    assert texts[0] == texts[1]


def test_declining_pauses_once_requests_only_come_back():
    clock = Clock()
    returns = Returns(clock)
    for request in range(3):
        assert returns.may_decline(request)
        clock.now += 0.1
        assert returns.may_decline(request)
        clock.now += 0.15
        assert not returns.may_decline(request)
    assert not returns.may_decline(3)
    clock.now += 11
    assert returns.may_decline(0)


def test_declining_goes_on_while_others_take_most_requests():
    clock = Clock()
    returns = Returns(clock)
    for request in range(200):
        assert returns.may_decline(request)
        clock.now += 0.25
        if request % 3 == 0:
            assert not returns.may_decline(request)


@given(st.text() | st.text("AW10xyz_-", max_size=30))
def test_a_garbled_header_says_nothing(text):
    assert Report.decode(f"{text}\udcff") is None
    assert Outlook.from_baggage([f"{OUTLOOK_KEY}=A{text}"]) is None


def test_a_client_cannot_speak_for_the_relay():
    assert Outlook.from_baggage([EXPLORES["baggage"], INSISTS["baggage"]]) == Outlook()
