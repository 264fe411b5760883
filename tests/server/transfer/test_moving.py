"""What arrives is what the decoder would have computed."""

import random
from contextlib import AsyncExitStack

import pytest

from slotserve.sampling import SamplingParams
from slotserve.server.transfer import fetching
from tests.server.api.test_tls import pki, session  # noqa: F401
from tests.support.engines import cpu
from tests.support.http import CHAT, COMPLETIONS, Api, until
from tests.support.ledger import VOCABULARY, expected_output
from tests.support.moving import moving_ledger
from tests.support.plain import save_plain_adapter

from .pairs import computed, fetches, holds_nothing, metric, pair, split, ticket_from, worker

GREEDY = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}
ROW_BYTES = 2 * 2 * 2 * 12 * 4  # layers, keys and values, heads, features, float32
tokens = random.Random()


@pytest.fixture(autouse=True)
def same_prompts_in_any_order(request):
    """Unlike backends may part at a near-tie, so no run gets to try new prompts."""
    tokens.seed(request.node.name)


def fresh(length, vocabulary=200):
    return tokens.choices(range(vocabulary), k=length)


def received(api):
    return metric(api, "slotserve:kv_transfer_bytes_total", direction="received")


@pytest.mark.parametrize("sizes", [(4, 16), (16, 4), (3, 5)])
@pytest.mark.parametrize("shape", [{}, {"windows": (None, 9), "sinks": 2}, {"windows": (None, 9), "states": 40}])
async def test_unlike_blocks_windows_and_states_leave_one_token_to_compute(plain_model, sizes, shape, monkeypatch):
    monkeypatch.setattr(fetching, "PIECE_BYTES", 64)
    monkeypatch.setattr(fetching, "MAX_PIECES", 3)
    backends = [moving_ledger(block_size=size, blocks=200, **shape) for size in sizes]
    stem = fresh(70, VOCABULARY)
    async with pair(plain_model, backends, generation_config="vllm") as (prefiller, decoder):
        for length in (1, 2, 16, 17, 49, 70, 33, 61):
            body = {"prompt": stem[:length], "max_tokens": 4, "seed": 1, "ignore_eos": True, "return_token_ids": True}
            before = backends[1].computed
            (choice,) = (await split(prefiller, decoder, **body))["choices"]
            assert choice["token_ids"] == expected_output(stem[:length], SamplingParams(max_tokens=4, seed=1))
            assert backends[1].computed - before == 4
        await until(lambda: holds_nothing(prefiller) and holds_nothing(decoder))


async def test_every_kind_of_request_gives_one_workers_bits(plain_model):
    kinds = [
        {"prompt": fresh(100), "logprobs": 2},
        {"prompt": fresh(100), "n": 3, "temperature": 1, "seed": 5, "logprobs": 0},
        {"prompt": [fresh(70), fresh(33), fresh(90)], "n": 2},
        {"prompt": [fresh(50)] * 2},
        {"prompt": fresh(100), "guided_regex": "[a-z ]+", "ignore_eos": False},
        {"prompt": fresh(100), "allowed_token_ids": [2], "ignore_eos": False},  # the router's min_tokens forbids it
    ]
    async with pair(plain_model) as (prefiller, decoder), worker(plain_model) as alone:
        for kind in kinds:
            reply = await split(prefiller, decoder, **GREEDY | kind)
            assert reply["choices"] == (await alone.post(COMPLETIONS, **GREEDY | kind))["choices"]
            assert computed(reply) == len(reply["choices"]) // kind.get("n", 1)
            assert "kv_transfer_params" not in reply
        for kind in ({"use_beam_search": True, "n": 2}, {"echo": True, "logprobs": 1}, {"prompt_logprobs": 1}):
            body = {"prompt": fresh(100), **GREEDY, **kind}
            reply = await split(prefiller, decoder, **body)
            assert reply["choices"] == (await alone.post(COMPLETIONS, **body))["choices"]
            assert computed(reply) == (100 % 32 if "n" in kind else 100)  # a prompt's logprobs need all its logits
        await until(lambda: holds_nothing(prefiller) and holds_nothing(decoder))


async def test_what_the_decoder_has_is_not_fetched(plain_model):
    prompt = fresh(200)
    async with pair(plain_model) as (prefiller, decoder):
        await decoder.post(COMPLETIONS, prompt=prompt[:130], **GREEDY)
        for _ in range(2):
            assert computed(await split(prefiller, decoder, prompt=prompt, **GREEDY)) == 1
            assert received(decoder) == (199 - 128) * ROW_BYTES
        assert (fetches(decoder, "fetched"), fetches(decoder, "unneeded")) == (1, 1)
        assert metric(decoder, "vllm:external_prefix_cache_hits_total") == 199 - 128
        await until(lambda: holds_nothing(prefiller))
        assert metric(prefiller, "slotserve:kv_offers_lapsed_total") == 0


async def test_a_narrower_cache_sends_fewer_bytes(plain_model):
    async with (
        worker(plain_model, cpu(kv_dtype="float16"), kv_cache_tokens=4096) as prefiller,
        worker(plain_model, cpu(isa="numpy"), kv_cache_tokens=4096, threads=None) as decoder,
    ):
        body = {"prompt": fresh(100), "logprobs": 0, **GREEDY, "max_tokens": 1}
        reply = await split(prefiller, decoder, **body)
        own = await decoder.post(COMPLETIONS, **body, cache_salt="apart")
        assert (computed(reply), received(decoder)) == (1, 99 * ROW_BYTES / 2)
        moved, expected = (one["choices"][0]["logprobs"]["token_logprobs"] for one in (reply, own))
        assert moved == pytest.approx(expected, abs=0.02)


async def test_salts_and_adapters_stay_apart(plain_model, tmp_path):
    adapters = [f"{name}={save_plain_adapter(tmp_path / name, plain_model, seed=name)}" for name in "ab"]
    async with (
        worker(plain_model, lora_modules=adapters) as prefiller,
        worker(plain_model, lora_modules=adapters[::-1]) as decoder,  # numbered the other way
    ):
        for number, (own, other) in enumerate(
            [({"cache_salt": "a"}, {"cache_salt": "b"}), ({"model": "a"}, {"model": "b"}), ({}, {"prompt": fresh(80)})]
        ):
            body = {"prompt": fresh(80), "logprobs": 0, **GREEDY}
            ticket = await ticket_from(prefiller, **body | own)
            assert computed(await decoder.post(COMPLETIONS, **body | other, kv_transfer_params=ticket)) == 80
            assert fetches(decoder, "other_prompt") == number + 1
            reply = await decoder.post(COMPLETIONS, **body | own, kv_transfer_params=ticket)
            assert computed(reply) == 1
            assert reply["choices"] == (await prefiller.post(COMPLETIONS, **body | own))["choices"]
            assert computed(await decoder.post(COMPLETIONS, **body)) == (80 if own else 1)


async def test_it_works_without_prefix_caching_and_then_shares_nothing(plain_model):
    body = {"prompt": fresh(80), **GREEDY}
    async with pair(plain_model, enable_prefix_caching=False) as (prefiller, decoder):
        assert computed(await split(prefiller, decoder, **body)) == 1
        assert computed(await decoder.post(COMPLETIONS, **body)) == 80


@pytest.mark.slow
async def test_a_hybrid_model_moves_its_state(plain_model, tmp_path):
    from tests.support.checkpoints import FAMILIES, add_text_files, save_tiny

    save_tiny(tmp_path, "qwen3_next", vocab_size=1024, **FAMILIES["qwen3_next"])
    add_text_files(tmp_path, plain_model)
    body = {"prompt": fresh(77), "logprobs": 0, **GREEDY}
    async with pair(tmp_path, max_num_seqs=4) as (prefiller, decoder):
        reply = await split(prefiller, decoder, **body)
        assert computed(reply) == 1
        assert reply["choices"] == (await decoder.post(COMPLETIONS, **body, cache_salt="apart"))["choices"]


@pytest.mark.slow
@pytest.mark.parametrize("caches", [True, False])
async def test_a_ticket_serves_only_its_own_image(tmp_path, caches):
    from tests.support.image_files import asking, data_url, saved
    from tests.support.vision import picture, save_tiny_vision

    def about(seed):
        return {"messages": asking(data_url(saved(picture(seed, 64, 48)))), **GREEDY}

    save_tiny_vision(tmp_path, "qwen3_vl")
    async with pair(tmp_path, enable_prefix_caching=caches) as (prefiller, decoder):
        ticket = await ticket_from(prefiller, CHAT, **about(1))
        other = await decoder.post(CHAT, **about(2), kv_transfer_params=ticket)
        assert computed(other) == other["usage"]["prompt_tokens"]
        reply = await decoder.post(CHAT, **about(1), logprobs=True, kv_transfer_params=ticket)
        assert computed(reply) == 1
        assert reply["choices"] == (await decoder.post(CHAT, **about(1), logprobs=True, cache_salt="a"))["choices"]


async def test_a_window_is_held_while_later_prompts_pass_through_its_few_blocks(plain_model):
    sender = moving_ledger(blocks=400, windows=(None, 8), window_spare=12, sequences=1)
    receiver = moving_ledger(blocks=400, windows=(None, 8))
    async with pair(plain_model, [sender, receiver]) as (prefiller, decoder):
        reply = await split(prefiller, decoder, prompt=[fresh(9, VOCABULARY), fresh(300, VOCABULARY)], **GREEDY)
        assert computed(reply) == 2


async def test_peers_that_require_each_others_certificates(plain_model, pki):  # noqa: F811
    tls = {"ssl_certfile": pki.cert, "ssl_keyfile": pki.key, "ssl_ca_certs": pki.ca, "ssl_cert_reqs": 2}
    async with pair(plain_model, **tls) as workers, AsyncExitStack() as stack:
        sessions = [session(one.server.url, pki, pki.authority.issue_cert("router.example")) for one in workers]
        prefiller, decoder = [Api(await stack.enter_async_context(one)) for one in sessions]
        assert computed(await split(prefiller, decoder, prompt=fresh(100), **GREEDY)) == 1
