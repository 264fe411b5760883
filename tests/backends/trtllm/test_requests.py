import json
import re

import numpy as np
import pytest
from tokenizers import Tokenizer

from slotserve.backends import Capability
from slotserve.backends.trtllm.request import read_row
from slotserve.sampling import Grammar, SamplingParams, SlotBuffer
from tests.backends.trtllm.driving import PROMPT, loaded, trtllm
from tests.backends.trtllm.models import greedy, load_model, save_adapter, save_engine
from tests.support.checkpoints import oracle_logprobs
from tests.support.http import COMPLETIONS, serving


def row(choice=0, **values):
    slots = SlotBuffer.allocate(1, 16)
    slots.assign(0, SamplingParams(**values), PROMPT, choice=choice)
    return read_row(slots, 0, 203)


def test_every_seed_and_choice_gives_a_seed_of_its_own_in_the_vendors_range():
    rows = [row(choice, seed=seed) for seed in (-(2**63), -1, 0, 1, 2**63 + 5) for choice in (0, 1)] + [row(), row()]
    seeds = {request.sampling.seed for request in rows}
    assert len(seeds) == len(rows)
    assert all(type(seed) is int and 0 <= seed < 2**63 for seed in seeds)
    assert row(1, seed=5) == row(1, seed=5)


async def test_edge_values_reach_the_runtime_in_its_own_terms(route, small):
    _, model, options = route
    expected = greedy(load_model(small), PROMPT, 8)
    async with loaded(model, options) as driver:
        assert (await driver.reply(temperature=5, top_p=0)).tokens == expected
        assert (await driver.reply(temperature=1e-4, top_k=-1, seed=2**64 - 1)).tokens == expected
        assert (await driver.reply(temperature=1e-4, top_k=2**40)).tokens == expected
        assert (await driver.reply(temperature=50)).tokens != (await driver.reply(temperature=50)).tokens
        nothing = await driver.reply(max_tokens=0)
        assert (nothing.tokens, nothing.finish_reason) == ([], "length")


async def test_min_tokens_holds_back_every_stop_id_and_then_lets_go(route, small):
    _, model, options = route
    stops = [50, 60, 70]
    bias = {50: 60.0, 60: 80.0, 70: 100.0}
    expected = greedy(load_model(small), PROMPT, 5, suppress_tokens=stops)
    async with loaded(model, options) as driver:
        reply = await driver.reply(min_tokens=5, logit_bias=bias, stop_token_ids=frozenset({50}), end_ids=[60, 70])
    assert reply.tokens == [*expected, 70]


async def test_it_goes_on_from_another_workers_output(route):
    _, model, options = route
    values = {"max_tokens": 12, "frequency_penalty": 2, "min_tokens": 9, "logit_bias": {50: 100.0}, "end_ids": [50]}
    async with loaded(model, options) as driver:
        whole = await driver.reply(**values)
        rest = await driver.reply(output=whole.tokens[:5], **values)
    assert (len(whole.tokens), rest.tokens) == (10, whole.tokens[5:])


async def test_a_request_in_many_legs_keeps_its_penalties_and_raw_logprobs(route, small):
    bench, model, options = route
    oracle, tokens = load_model(small), list(PROMPT)
    for _ in range(40):
        scores = oracle_logprobs(oracle, tokens)[-1] - 2 * np.bincount(tokens[len(PROMPT) :], minlength=203)
        scores[0] -= 1e9 * (len(tokens) < len(PROMPT) + 20) + 100
        tokens.append(int(scores.argmax()))
    async with loaded(model, options) as driver:
        bench.jobs.clear()
        reply = await driver.reply(
            max_tokens=40, min_tokens=20, end_ids=[0], logit_bias={0: -100}, frequency_penalty=2, logprobs=1
        )
    assert len(bench.jobs) > 1
    assert reply.tokens == tokens[len(PROMPT) :]
    expected = oracle_logprobs(oracle, tokens)[range(len(PROMPT) - 1, len(tokens) - 1), reply.tokens]
    np.testing.assert_allclose([entry.logprob for entry in reply.logprobs], expected, atol=1e-3)


@pytest.mark.parametrize("values", [{"temperature": 0.001}, {"temperature": 5, "top_k": 1}])
async def test_penalties_do_not_depend_on_the_temperature(route, values):
    _, model, options = route
    penalised = {"logit_bias": {50: 12, 60: 8}, "frequency_penalty": 1.5, "presence_penalty": 2, "max_tokens": 12}
    async with loaded(model, options) as driver:
        expected = (await driver.reply(**penalised)).tokens
        assert len(set(expected)) > 2
        assert (await driver.reply(**penalised, **values, seed=1)).tokens == expected


async def test_legs_do_not_repeat_their_random_numbers(install, small):
    install("1.2")
    async with loaded(small) as driver:
        reply = await driver.reply(max_tokens=32, temperature=1e6, seed=1, logprobs=0)
    assert reply.tokens[:16] != reply.tokens[16:]


async def test_plain_logprobs_on_1_3_stream_in_one_request_without_logits(install, small):
    bench = install("1.3")
    async with loaded(small) as driver:
        bench.jobs.clear()
        reply = await driver.reply(max_tokens=40, logprobs=2)
    assert len(reply.logprobs) == 40
    assert [(job.streaming, job.logits) for job in bench.jobs] == [(True, False)]


async def test_what_no_capability_names_is_still_never_dropped(install, tiny_model, tmp_path):
    install("1.2")
    async with loaded(save_engine(tmp_path / "engine", tiny_model, max_input_len=8)) as driver:
        refused = await driver.reply(temperature=1, top_k=2000)
        assert ("top_k above 1024" in refused.error, refused.caller_at_fault) == (True, True)
        assert "input limit of 8" in (await driver.reply(min_tokens=5, end_ids=[2])).error
        assert len((await driver.reply(min_tokens=8, end_ids=[2])).tokens) == 8


async def test_a_runtime_that_only_decodes_greedily_refuses_to_sample(install, small):
    install("1.3").dropped |= {"temperature", "top_k", "top_p", "embedding_bias"}
    async with loaded(small) as driver:
        assert "set temperature to 0" in (await driver.reply(temperature=1)).error
        assert "min_tokens" in (await driver.reply(min_tokens=2, end_ids=[2])).error
        assert len((await driver.reply()).tokens) == 8


async def test_adapters_are_chosen_by_row(route, small, tmp_path):
    _, model, options = route
    if model != small:
        model = save_engine(tmp_path / "with-lora", small, plugins={"lora_plugin": "float32"})
    first = save_adapter(tmp_path / "first", small, rank=2, modules=("q_proj", "v_proj"))
    second = save_adapter(tmp_path / "second", small, rank=80, modules=("up_proj",))
    expected = [greedy(load_model(small, adapter), PROMPT, 8) for adapter in (None, first, second)]
    assert len(set(map(tuple, expected))) == 3
    async with loaded(model, options, adapters={"first": first, "second": second}) as driver:
        assert Capability.ADAPTERS in driver.limits.capabilities
        for adapter in range(3):
            driver.seat(adapter, adapter=adapter)
        assert [reply.tokens for reply in await driver.finish(0, 1, 2)] == expected
    async with loaded(model, {"lora_dir": str(second)}, adapters={"first": first}) as driver:
        assert [(await driver.reply(adapter=adapter)).tokens for adapter in (0, 1)] == [expected[2], expected[1]]


async def test_cache_salts_reach_the_runtime(route):
    bench, model, _ = route
    async with loaded(model, {"kv_cache_enable_block_reuse": True}) as driver:
        assert Capability.CACHE_SALT in driver.limits.capabilities
        for salt in (None, "a", "b", "a"):
            await driver.reply(salt=salt)
    none, first, other, again = (job.salt for job in bench.jobs[-4:])
    assert none is None
    assert None is not first == again != other


async def test_grammars(install, tiny_model):
    install("1.2")
    decode = Tokenizer.from_file(str(tiny_model / "tokenizer.json")).decode
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    schema |= {"additionalProperties": False, "x-guidance": {"whitespace_flexible": False}}
    async with loaded(tiny_model) as driver:
        assert Capability.GRAMMAR in driver.limits.capabilities

        async def text(kind, source):
            reply = await driver.reply(grammar=Grammar(kind, source), end_ids=[2], max_tokens=30, temperature=1)
            assert reply.tokens[-1] == 2
            return decode(reply.tokens[:-1])

        assert json.loads(await text("json", json.dumps(schema))) in ({"ok": True}, {"ok": False})
        assert re.fullmatch(r"[0-9]{3}-[ab]", await text("regex", "[0-9]{3}-[ab]"))
        assert await text("lark", 'start: "yes" | "no"') in ("yes", "no")
        begun = await driver.reply(grammar=Grammar("regex", "[0-9]{3}"), max_tokens=1)
        late = await driver.reply(grammar=Grammar("regex", "[0-9]{3}"), output=begun.tokens)
        assert "another worker's structured output" in late.error  # it has no compiled grammar to hold it to
        assert "LLGuidance" in (await driver.reply(grammar=Grammar("regex", "("))).error
        assert "together with" in (await driver.reply(grammar=Grammar("regex", "a"), logprobs=0)).error


async def test_http_refuses_what_the_sampler_would_drop(install, tiny_model):
    install("1.2")
    async with serving(tiny_model, trtllm(sampler="torch")) as api:
        for name, value in {"seed": 1, "min_p": 0.1, "presence_penalty": 0.5}.items():
            error = await api.error(COMPLETIONS, prompt="Hi", **{name: value})
            assert name in error["message"]
        reply = await api.post(COMPLETIONS, prompt="Hi", max_tokens=3, temperature=0)
    assert reply["usage"]["completion_tokens"] == 3


async def test_http_serves_an_engine_directory_within_its_limits(install, tiny_model, tmp_path):
    install("1.2")
    decode = Tokenizer.from_file(str(tiny_model / "tokenizer.json")).decode
    async with serving(save_engine(tmp_path / "engine", tiny_model), trtllm()) as api:
        events = await api.stream(COMPLETIONS, prompt=PROMPT, max_tokens=12, temperature=0)
        text = "".join(event["choices"][0]["text"] for event in events)
        assert text == decode(greedy(load_model(tiny_model), PROMPT, 12))
        reply = await api.post(COMPLETIONS, prompt=PROMPT, n=3, seed=1, temperature=5)
        assert len({choice["text"] for choice in reply["choices"]}) == 3
        assert "300" in (await api.error(COMPLETIONS, prompt=[30] * 301))["message"]
        assert "logprobs" in (await api.error(COMPLETIONS, prompt=PROMPT, logprobs=1))["message"]


@pytest.mark.parametrize(
    ("name", "lost"),
    [
        ("seed", {Capability.SEED}),
        ("min_p", {Capability.MIN_P}),
        ("frequency_penalty", {Capability.PENALTIES}),
        ("repetition_penalty", {Capability.PENALTIES}),
        ("prompt_ignore_length", {Capability.PENALTIES}),
        ("embedding_bias", {Capability.LOGIT_BIAS, Capability.PENALTIES, Capability.MIN_P, Capability.SEED}),
        ("guided_decoding", {Capability.GRAMMAR}),
    ],
)
async def test_the_checks_at_load_find_what_a_release_drops(install, tiny_model, name, lost):
    install("1.3").dropped.add(name)
    everything = {
        Capability[name] for name in "SEED MIN_P PENALTIES LOGIT_BIAS LOGPROBS TOP_LOGPROBS RESUMPTION".split()
    }
    async with loaded(tiny_model) as driver:
        assert driver.limits.capabilities == (everything | {Capability.GRAMMAR, Capability.CACHE_SALT}) - lost
