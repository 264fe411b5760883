"""A decoder that has more requests than room for them still computes no prompt."""

import asyncio
import random
from contextlib import contextmanager

import pytest

from slotserve.server.transfer import fetching
from tests.support.http import COMPLETIONS, until
from tests.support.ledger import VOCABULARY
from tests.support.moving import moving_ledger

from .pairs import computed, fetches, holds_nothing, pair, split, ticket_from

tokens = random.Random(1)


def fresh_body(length, **fields):
    return {"prompt": tokens.choices(range(VOCABULARY), k=length), "max_tokens": 6, "ignore_eos": True, **fields}


@contextmanager
def without_slots(api):
    api.scheduler.must_wait = lambda sequence, cached: True
    yield
    api.scheduler.must_wait = lambda sequence, cached: False
    api.server.state.model.engine.wake()


@pytest.mark.parametrize("states", [0, 8])
async def test_a_burst_of_prompts_takes_turns_at_the_room(plain_model, states):
    backends = [moving_ledger(blocks=400, states=states and 100), moving_ledger(blocks=32, sequences=4, states=states)]
    async with pair(plain_model, backends, kv_transfer_timeout=1000) as (prefiller, decoder):
        bodies = [fresh_body(50) for _ in range(8)]
        tickets = [await ticket_from(prefiller, **body) for body in bodies]
        replies = await asyncio.gather(
            *(decoder.post(COMPLETIONS, **body, kv_transfer_params=tickets.pop(0)) for body in bodies)
        )
        assert list(map(computed, replies)) == [1] * 8
        assert holds_nothing(decoder)


async def test_no_fetch_evicts_a_prompt_that_gave_way_while_it_waited_for_a_slot(plain_model):
    backends = [moving_ledger(blocks=400), moving_ledger(blocks=32)]
    async with pair(plain_model, backends, kv_transfer_timeout=1000) as (prefiller, decoder):
        with without_slots(decoder):
            first = asyncio.create_task(split(prefiller, decoder, **fresh_body(70)))
            await until(lambda: fetches(decoder, "fetched"))
            decoder.scheduler.cache.give_way()
            second = asyncio.create_task(split(prefiller, decoder, **fresh_body(70)))
            await until(lambda: decoder.server.state.model.admission.waiting == 2)
            urgent = asyncio.create_task(split(prefiller, decoder, **fresh_body(8, priority=-1)))
            await until(lambda: decoder.scheduler.waiting.peek().prompt_length == 8)
            assert len(decoder.scheduler.waiting) == 2
        assert list(map(computed, await asyncio.gather(first, second, urgent))) == [1, 1, 1]


async def test_a_fetch_that_gives_way_goes_on_if_there_is_still_room(plain_model, monkeypatch):
    monkeypatch.setattr(fetching, "PIECE_BYTES", 1)
    backends = [moving_ledger(), moving_ledger()]
    async with pair(plain_model, backends) as (prefiller, decoder):
        write, gave_way = backends[1].write_blocks, []
        backends[1].write_blocks = lambda *call: gave_way.append(decoder.scheduler.cache.give_way()) or write(*call)
        assert computed(await split(prefiller, decoder, **fresh_body(33))) == 1
        assert any(gave_way)


async def test_a_decoder_that_stays_full_declines_and_the_offer_is_dropped(plain_model):
    backends = [moving_ledger(blocks=32), moving_ledger(blocks=32)]
    async with pair(plain_model, backends, kv_transfer_timeout=1000) as (prefiller, decoder):
        decoder.server.state.transfer.rooms[decoder.server.state.model].seconds = 0.05
        running = asyncio.Event()
        backends[1].wait = lambda batch: running.wait()
        busy = asyncio.create_task(decoder.post(COMPLETIONS, **fresh_body(16)))
        await until(lambda: decoder.scheduler.running)
        late = asyncio.create_task(split(prefiller, decoder, **fresh_body(120)))
        await until(lambda: fetches(decoder, "no_room") and holds_nothing(prefiller))
        running.set()
        assert computed(await late) == 120
        await busy


async def test_a_request_never_waits_for_its_own_prompts_nor_for_a_beam_search_that_has_begun(plain_model):
    backends = [moving_ledger(blocks=400), moving_ledger(blocks=32)]
    async with pair(plain_model, backends, kv_transfer_timeout=1000) as (prefiller, decoder):
        await split(prefiller, decoder, **fresh_body(1, prompt=[fresh_body(70)["prompt"] for _ in range(2)]))
        assert (fetches(decoder, "fetched"), fetches(decoder, "no_room")) == (1, 1)
    async with pair(plain_model) as (prefiller, decoder):
        claims = []
        observers = decoder.server.state.model.engine.stats.observers
        observers.append(lambda *_: claims.append(len(decoder.scheduler.cache.claims)))
        await split(prefiller, decoder, **fresh_body(70, use_beam_search=True, n=2, temperature=0))
        assert (claims[0], claims[-1]) == (1, 0)


async def test_a_prompt_that_needs_no_fetch_is_held_like_one_that_does(plain_model):
    async with pair(plain_model, [moving_ledger(), moving_ledger()]) as (prefiller, decoder):
        body = fresh_body(33)
        await decoder.post(COMPLETIONS, **body)
        with without_slots(decoder):
            again = asyncio.create_task(split(prefiller, decoder, **body))
            await until(lambda: fetches(decoder, "unneeded"))
            assert decoder.scheduler.cache.holds
        await again
