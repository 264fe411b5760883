"""What a relay passes on of the workers' pace, and how it asks again after a decline."""

import pytest

from slotserve.server.pace import DECLINED, REPORT_HEADER, Outlook, Report
from slotserve.server.relay.paces import MAX_DECLINES, MAX_SEARCH_SECONDS, Paces, Search
from tests.server.relay.rig import cut_relay, relaying
from tests.support.http import CHAT, HI, serving
from tests.support.paced import Clock, Paced

FAST = Report("fast", "model", pace=12, idle_pace=10, can_meet_target=True, backlog=0, gain=80)
BEHIND = Report("fast", "model", pace=45, idle_pace=10, can_meet_target=True, backlog=3, gain=0)
SLOW = Report("slow", "model", pace=50, idle_pace=50, can_meet_target=False, backlog=0, gain=20)
NO_WORKER_LEFT = 503, {"Content-Type": "text/plain; charset=utf-8"}


@pytest.fixture
def paces():
    return Paces(Clock())


def answer(status, report):
    return status, {REPORT_HEADER: report.encode()}


def outlook_of(search):
    return Outlook.from_baggage([search.marked({"baggage": "user=1"})["baggage"]])


def test_slow_workers_are_offered_only_as_many_requests_as_the_backlog_holds(paces):
    paces.note(BEHIND, declined=False)
    heard = [paces.outlook().reports[0] for _ in range(5)]
    assert [(report.backlog, report.pace) for report in heard] == [(3, 45), (2, 45), (1, 45), (0, 10), (0, 10)]


def test_an_old_report_is_of_an_idle_worker_and_a_very_old_one_is_forgotten(paces):
    paces.note(BEHIND, declined=False)
    paces.clock.now += 20
    assert [(report.backlog, report.pace) for report in paces.outlook().reports] == [(0, 10)]
    paces.clock.now += 60
    assert paces.outlook() == Outlook(explores=True)


def test_nobody_counts_on_a_worker_that_has_declined(paces):
    assert not Search(paces).was_declined(*answer(200, FAST))
    assert paces.outlook().reports == (FAST,)
    assert Search(paces).was_declined(*answer(DECLINED, FAST))
    assert paces.outlook() == Outlook(explores=False)  # or the last one left would decline too


def test_a_large_fleet_fits_in_a_header_with_the_best_of_each_model(paces):
    for index in range(1000):
        paces.note(Report(f"{index:08}", f"{index % 2:08}", 2000.25 - index, 10.25, True, 0, 1.125), declined=False)
    assert [int(report.worker) for report in paces.outlook().reports] == list(range(999, 991, -1))
    for index in range(1000):
        paces.note(Report(f"{index:08}", f"{index:08}", 2000.25, 1000.25, True, 1000, 1.125), declined=False)
    assert len(paces.outlook().as_baggage()) < 4096


@pytest.mark.parametrize("cause", ["no worker left", "the same worker", "time"])
def test_a_search_ends_by_insisting(paces, cause):
    paces.note(FAST, declined=False)
    search = Search(paces)
    assert search.was_declined(*answer(DECLINED, SLOW))
    assert not search.was_declined(503, {"Content-Type": "application/json"})  # as from a worker that drains
    assert outlook_of(search) == Outlook((FAST,), explores=True)
    if cause == "no worker left":
        assert not search.was_declined(*NO_WORKER_LEFT)
    else:
        paces.clock.now += (MAX_SEARCH_SECONDS + 1) * (cause == "time")
        for _ in range(1 if cause == "time" else MAX_DECLINES - 1):
            assert search.was_declined(*answer(DECLINED, SLOW))
    paces.note(FAST, declined=False)
    assert outlook_of(search) == Outlook()
    assert not search.was_declined(*answer(DECLINED, SLOW))  # so even a worker that ignores it cannot cause a spin
    search.was_declined(*answer(200, SLOW))
    assert FAST in outlook_of(search).reports  # if its stream breaks, it searches anew


def test_exploring_in_vain_is_done_ever_less(paces):
    for rest in (60, 240, 960):
        paces.forget()
        paces.forget()  # by another request of the same moment
        paces.clock.now += rest - 1
        assert not paces.outlook().explores
        paces.clock.now += 2
        assert paces.outlook().explores


async def test_a_lone_worker_that_can_never_meet_the_target_serves_everyone(plain_model, monkeypatch):
    async with (
        serving(plain_model, Paced(plain_model, monkeypatch, 50), target_itl_ms=25) as worker,
        relaying(worker.server.url) as api,
    ):
        for _ in range(3):
            await api.stream(CHAT, messages=HI, max_tokens=3)
            await api.post("/v1/messages", messages=HI, max_tokens=3)
        registry = api.server.state.metrics.registry
        assert 0 < registry.get_sample_value("slotserve:relay_retries_total", {"cause": "declined"}) <= MAX_DECLINES


async def test_a_broken_stream_goes_on_where_the_target_can_be_met(plain_model, monkeypatch):
    async with (
        serving(plain_model, slow := Paced(plain_model, monkeypatch, 50), target_itl_ms=25) as first,
        serving(plain_model, fast := Paced(plain_model, monkeypatch, 10), target_itl_ms=25) as second,
        cut_relay(first, second) as api,
    ):
        fast.delay = 0.005
        api.cutter.cut = lambda: (3 if len(api.cutter.bodies) == 2 else 10**6, 0)
        chunks = await api.stream(CHAT, messages=HI, max_tokens=30, stream_options={"include_usage": True})
    assert chunks[-1]["usage"]["completion_tokens"] == 30
    assert (api.cutter.cuts, len(api.cutter.bodies), slow.served, fast.served) == (1, 4, 0, 2)
