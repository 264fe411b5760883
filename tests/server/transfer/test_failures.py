"""Whatever goes wrong, the decoder computes the prompt, says why, and keeps nothing. All peers here are the test's."""

import asyncio
import base64
import logging
import random

import msgspec
import pytest
from aiohttp import web

from slotserve.backends import StartupError
from slotserve.server import ServeSettings
from slotserve.server.api import bodies
from slotserve.server.flags import FlagError, read_settings
from slotserve.server.transfer import fetching, offers
from slotserve.server.transfer.wire import PATH, TAG_BYTES, Order, Piece, Signer, Ticket
from tests.support.http import COMPLETIONS, serving, until
from tests.support.ledger import LedgerBackend
from tests.support.plain import save_plain

from .pairs import (
    FOR_PREFILL,
    SECRET,
    computed,
    fetches,
    holds_nothing,
    metric,
    pair,
    split,
    stand_in,
    ticket_from,
    worker,
)

PIECE = 32 * 384 + TAG_BYTES  # a block of the plain model on cpu
tokens = random.Random(1)


def fresh_body(length=100, vocabulary=200):
    prompt = tokens.choices(range(vocabulary), k=length)
    return {"prompt": prompt, "max_tokens": 6, "temperature": 0, "ignore_eos": True}


def opened(params):
    return Signer(SECRET).open(base64.b64decode(params["ticket"]), Ticket)


def altered(params, secret=SECRET, **changes):
    sealed = Signer(secret).seal(msgspec.structs.replace(opened(params), **changes))
    return {**params, "ticket": base64.b64encode(sealed).decode()}


async def refuse(http, order):
    return web.Response(status=500)


async def falls_back(decoder, body, params, outcome):
    """Gives how many of the prompt's tokens were computed."""
    body = {**body, "logprobs": 1}
    before = fetches(decoder, outcome)
    reply = await decoder.post(COMPLETIONS, **body, kv_transfer_params=params)
    assert fetches(decoder, outcome) == before + 1
    assert reply["choices"] == (await decoder.post(COMPLETIONS, **body, cache_salt="apart"))["choices"]
    await until(lambda: holds_nothing(decoder))
    return computed(reply)


async def test_nothing_unsigned_makes_it_connect(plain_model, caplog):
    async with pair(plain_model) as (prefiller, decoder), stand_in(refuse) as (url, seen):

        def in_vllms_form(params):
            return {"do_remote_prefill": True, "remote_host": "127.0.0.1", "remote_port": int(url.rpartition(":")[2])}

        def spliced(params):
            signed, changed = (base64.b64decode(one["ticket"]) for one in (params, altered(params, url=url)))
            return {**params, "ticket": base64.b64encode(signed[: 1 + TAG_BYTES] + changed[1 + TAG_BYTES :]).decode()}

        forgeries = [
            in_vllms_form,
            spliced,
            lambda params: altered(params, "another fleet's secret", url=url),
            lambda params: {**params, "ticket": params["ticket"][:-8]},
            *(lambda params, value=value: {**params, "ticket": value} for value in (7, "", "é\n", [], "A" * 20000)),
        ]
        for forge in forgeries:
            body = fresh_body()
            assert await falls_back(decoder, body, forge(await ticket_from(prefiller, **body)), "untrusted") == 100
        body = fresh_body()
        old = altered(await ticket_from(prefiller, **body), url=url, expires=0.0)
        assert await falls_back(decoder, body, old, "expired") == 100
        assert not seen
        assert caplog.text.count("computes its own prompt (untrusted)") == len(forgeries)
        assert (await decoder.error(COMPLETIONS, prompt="a", kv_transfer_params=3))["param"] == "kv_transfer_params"


async def test_a_ticket_names_the_socket_and_never_a_header(plain_model):
    async with worker(plain_model) as prefiller:
        params = await ticket_from(prefiller, **fresh_body(), headers={"Host": "elsewhere.invalid"})
        assert opened(params).url == prefiller.server.url


async def test_damaged_data_changes_no_output(plain_model, monkeypatch):
    monkeypatch.setattr(fetching, "PIECE_BYTES", 1)
    earlier = []

    async def pass_on(http, order):
        async with prefiller.session.post(PATH, data=order) as response:
            earlier.append(await response.read())
        return web.Response(body=damage(earlier[-1]))

    async with (
        stand_in(pass_on) as (url, _),
        worker(plain_model, kv_transfer_url=url) as prefiller,
        worker(plain_model) as decoder,
    ):
        for damage, whole_pieces in [  # noqa: B007
            (lambda data: b"", 0),
            (lambda data: data[: PIECE + 100], 1),
            (lambda data: data[:-1], 3),
            (lambda data: data[: 2 * PIECE] + bytes([data[2 * PIECE] ^ 1]) + data[2 * PIECE + 1 :], 2),
            (lambda data: data[PIECE : 2 * PIECE] + data[:PIECE] + data[2 * PIECE :], 0),
            (lambda data: earlier[-2], 0),
            (lambda data: bytes(2**24), 0),
        ]:
            body = fresh_body()
            params = await ticket_from(prefiller, **body)
            assert await falls_back(decoder, body, params, "corrupt") == 100 - 32 * whole_pieces


async def test_a_peer_that_is_dead_slow_or_redirects(plain_model, closed_port):
    woken = asyncio.Event()

    async def trickle(http, order):
        response = web.StreamResponse()
        await response.prepare(http)
        await response.write(bytes(100))
        await woken.wait()
        return response

    async def redirect(http, order):
        raise web.HTTPTemporaryRedirect(elsewhere + PATH)

    async with (
        worker(plain_model) as prefiller,
        worker(plain_model) as decoder,
        worker(plain_model, kv_transfer_timeout=0.2) as impatient,
        stand_in(refuse) as (elsewhere, seen),
        stand_in(redirect) as (redirecting, _),
        stand_in(trickle) as (slow, asked),
    ):
        dead = f"http://127.0.0.1:{closed_port}"
        for url, api, outcome in [
            (dead, decoder, "unreachable"),
            (redirecting, decoder, "unreachable"),
            (slow, impatient, "timeout"),
        ]:
            body = fresh_body()
            assert await falls_back(api, body, altered(await ticket_from(prefiller, **body), url=url), outcome) == 100
        assert not seen

        body = {**fresh_body(), "prompt": [fresh_body()["prompt"] for _ in range(5)]}
        asked.clear()
        await impatient.post(
            COMPLETIONS, **body, kv_transfer_params=altered(await ticket_from(prefiller, **body), url=slow)
        )
        assert len(asked) <= 1  # the prompts share one time limit

        body = fresh_body()
        await decoder.post(COMPLETIONS, **body | {"prompt": body["prompt"][:40]})
        params = altered(await ticket_from(prefiller, **body), url=slow)
        leaving = asyncio.create_task(decoder.post(COMPLETIONS, **body, kv_transfer_params=params))
        await until(lambda: decoder.scheduler.cache.holds)
        leaving.cancel()
        await until(lambda: holds_nothing(decoder))
        woken.set()


async def test_blocks_that_are_evicted_midway_end_the_data(plain_model, monkeypatch):
    monkeypatch.setattr(fetching, "PIECE_BYTES", 1)
    read = offers.Offer.read

    async def read_after_a_large_request(offer, piece):
        if piece.start:
            await prefiller.post(COMPLETIONS, **fresh_body(500))
        return await read(offer, piece)

    monkeypatch.setattr(offers.Offer, "read", read_after_a_large_request)
    async with pair(plain_model, kv_cache_tokens=512) as (prefiller, decoder):
        body = fresh_body()
        assert await falls_back(decoder, body, await ticket_from(prefiller, **body), "corrupt") == 100 - 32
        await until(lambda: holds_nothing(prefiller))


async def test_other_weights_are_not_believed(plain_model, tmp_path):
    async with worker(save_plain(tmp_path, seed=1)) as prefiller, worker(plain_model) as decoder:
        body = fresh_body()
        assert await falls_back(decoder, body, await ticket_from(prefiller, **body), "other_model") == 100


async def test_an_offer_lapses_in_time(plain_model):
    async with worker(plain_model, kv_transfer_timeout=0.05) as prefiller, worker(plain_model) as decoder:
        body = fresh_body()
        params = await ticket_from(prefiller, **body)
        await until(lambda: holds_nothing(prefiller))
        assert await falls_back(decoder, body, params, "expired") == 100
        assert metric(prefiller, "slotserve:kv_offers_lapsed_total") == 1


async def test_offers_are_bounded_and_starve_nobody(plain_model, monkeypatch):
    monkeypatch.setattr(offers, "MAX_OFFERS", 6)
    async with worker(plain_model, kv_cache_tokens=512, kv_transfer_timeout=1000) as prefiller:
        async with worker(plain_model) as decoder:
            requests = [fresh_body(120) for _ in range(9)]
            tickets = [await ticket_from(prefiller, **body) for body in requests]
            assert metric(prefiller, "slotserve:kv_offers") == 6
            assert computed(await decoder.post(COMPLETIONS, **requests[-1], kv_transfer_params=tickets[-1])) == 1
            await prefiller.post(COMPLETIONS, **fresh_body(500))
            assert await falls_back(decoder, requests[-2], tickets[-2], "expired") == 120
        assert prefiller.scheduler.preemptions == 0


async def test_only_a_signed_order_gets_data_and_it_needs_no_key(plain_model):
    async with worker(plain_model, api_key="key", allowed_hosts="api.example") as prefiller:
        headers = {"Authorization": "Bearer key", "Host": "api.example"}
        params = await ticket_from(prefiller, **fresh_body(), headers=headers)
        ticket = opened(params)
        order = Order(ticket.id, *ticket.ends, b"", [Piece(0, 0, 32)], True)

        async def ask(data):
            async with prefiller.session.post(PATH, data=data) as response:
                return response.status, len(await response.read())

        for data in (b"{}", base64.b64decode(params["ticket"]), Signer("another fleet's secret").seal(order)):
            assert (await ask(data))[0] == 403
        assert (await ask(bytes(5000)))[0] == 413
        prefiller.server.state.refusing = True  # a worker that drains still hands over what it has computed
        assert await ask(Signer(SECRET).seal(order)) == (200, PIECE)
        assert (await ask(Signer(SECRET).seal(order)))[0] == 410


async def test_a_worker_that_drains_waits_for_a_new_offer_and_not_for_an_old_one(plain_model, monkeypatch):
    monkeypatch.setattr(offers, "AWAITED_SECONDS", 1000)
    async with pair(plain_model, kv_transfer_timeout=1000, drain_timeout=1000) as (prefiller, decoder):
        body = fresh_body()
        params = await ticket_from(prefiller, **body)
        draining = asyncio.create_task(prefiller.server.drain())
        await decoder.post(COMPLETIONS, **fresh_body())
        assert not draining.done()
        assert computed(await decoder.post(COMPLETIONS, **body, kv_transfer_params=params)) == 1
        await until(draining.done)

        await ticket_from(decoder, **fresh_body())
        monkeypatch.setattr(offers, "AWAITED_SECONDS", 0.01)
        await asyncio.wait_for(decoder.server.drain(), 100)


async def test_a_worker_without_the_secret_ignores_the_field(plain_model, caplog, monkeypatch):
    monkeypatch.setattr(bodies, "_warnings", set())
    caplog.set_level(logging.WARNING)
    async with serving(plain_model, threads=1, kv_cache_tokens=1024) as api:
        for params in (FOR_PREFILL, {"do_remote_prefill": True, "ticket": "x"}, 3):
            assert "kv_transfer_params" not in await api.post(COMPLETIONS, **fresh_body(), kv_transfer_params=params)
        await api.post(PATH, status=404)
    assert "ignoring the unknown request field 'kv_transfer_params'" in caplog.text


async def test_a_role_keeps_a_worker_to_its_side(plain_model):
    async with (
        worker(plain_model, kv_transfer_config={"kv_role": "kv_producer"}) as producer,
        worker(plain_model, kv_transfer_config={"kv_role": "kv_consumer"}) as consumer,
    ):
        assert computed(await split(producer, consumer, **fresh_body())) == 1
        assert "kv_transfer_params" not in await consumer.post(COMPLETIONS, prompt="a", kv_transfer_params=FOR_PREFILL)
        await producer.post(COMPLETIONS, prompt="a", kv_transfer_params={"do_remote_prefill": True})
        assert metric(producer, "slotserve:kv_fetches_total") == 0


async def test_a_backend_whose_kv_cannot_move_is_refused(plain_model):
    with pytest.raises(StartupError, match="--kv-transfer-secret: the KV of tiny cannot move"):
        async with worker(plain_model, LedgerBackend()):
            pass


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("--kv-transfer-secret short", "at least 16 characters"),
        ('--kv-transfer-config {"kv_connector":"NixlConnector","kv_role":"kv_both"}', "needs --kv-transfer-secret"),
        (f"--kv-transfer-secret {'s' * 16} --kv-transfer-config.kv_connector LMCacheConnectorV1", "only NixlConnector"),
        (f"--kv-transfer-secret {'s' * 16} --kv-transfer-url pod:8000", "an http or https URL"),
    ],
)
def test_bad_flags_are_refused_by_name(line, problem):
    with pytest.raises(FlagError, match=problem):
        read_settings(ServeSettings, ["model", *line.split()], {})
