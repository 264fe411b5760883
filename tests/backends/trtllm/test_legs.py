"""Long replies, in a cache that admits a request only if all that it may give would fit."""

import json
import random
import re

import jsonschema
import pytest
from llguidance import LLTokenizer
from tokenizers import Tokenizer

from slotserve.backends.trtllm import route as route_module
from slotserve.backends.trtllm.grammar import GrammarGuard, as_lark
from slotserve.backends.trtllm.request import Request
from slotserve.sampling import Grammar
from slotserve.server.text.grammar_trial import compile_grammar
from tests.backends.trtllm.driving import PROMPT, loaded, trtllm
from tests.backends.trtllm.models import grammar_tokenizer, greedy, load_model, save_engine
from tests.support.http import CHAT, serving

DIGITS = {"type": "array", "items": {"enum": [1, 2, 3]}, "minItems": 6, "maxItems": 8}


@pytest.fixture
def short_legs(monkeypatch):
    monkeypatch.setattr(route_module, "_LEG_TOKENS", 5)


def compiled(model, kind, source):
    return Grammar(kind, source, compile_grammar(kind, source, grammar_tokenizer(str(model))))


async def assert_all_run_at_once(driver, **values):
    """Four requests with no limit but the context all give tokens before any has given 100."""
    counts = dict.fromkeys(range(4), 0)
    for slot in counts:
        driver.seat(slot, max_tokens=driver.limits.max_model_len - len(PROMPT), **values)
    while not all(counts.values()):
        for result in await driver.step():
            assert result.error is None
            counts[result.slot] += len(result.tokens)
        assert max(counts.values()) < 100


async def test_requests_without_a_limit_run_at_once_in_a_cache_of_known_size(route):
    _, model, options = route
    async with loaded(model, options, kv_cache_tokens=512, max_num_seqs=4) as driver:
        await assert_all_run_at_once(driver)


async def test_they_do_with_grammars_and_in_a_cache_of_unknown_size(install, tiny_model):
    install("1.2").cache_tokens = 2100
    async with loaded(tiny_model) as driver:
        await assert_all_run_at_once(driver, grammar=compiled(tiny_model, "regex", "[a-z]{4000}"), end_ids=[2])


async def test_legs_give_the_tokens_of_one_request(route, small, short_legs):
    bench, model, options = route
    async with loaded(model, options) as driver:
        bench.jobs.clear()
        reply = await driver.reply(max_tokens=60)
    assert reply.tokens == greedy(load_model(small), PROMPT, 60)
    assert [job.max_tokens for job in bench.jobs] == [5, 5, 7, 10, 15, 18]


async def test_an_engines_legs_keep_within_its_prompt_limit(install, small, tmp_path, short_legs):
    install("1.2")
    async with loaded(save_engine(tmp_path / "engine", small, max_input_len=16)) as driver:
        assert (await driver.reply(max_tokens=40)).tokens == greedy(load_model(small), PROMPT, 40)


async def test_a_context_that_the_vendor_shortened_ends_replies_and_refuses_prompts(route, small, short_legs):
    bench, model, options = route
    bench.cache_tokens = 46  # where a leg ends
    async with loaded(model, options) as driver:
        reply = await driver.reply(max_tokens=100)
        assert (len(PROMPT) + len(reply.tokens), reply.finish_reason, reply.error) == (46, "length", None)
        refused = await driver.reply([7] * 50)
        assert "context that fits" in refused.error
        assert refused.caller_at_fault


async def test_a_grammar_gives_the_same_tokens_in_legs_as_in_one_request(install, tiny_model, short_legs):
    bench = install("1.2")
    decode = Tokenizer.from_file(str(tiny_model / "tokenizer.json")).decode
    values = {"end_ids": [2], "max_tokens": 60, "logit_bias": {2: 100}}
    async with loaded(tiny_model) as driver:
        source = "[a-z ]{50}[0-9]{3}"
        whole = await driver.reply(grammar=Grammar("regex", source), **values)  # not compiled, so in one leg
        bench.jobs.clear()
        in_legs = await driver.reply(grammar=compiled(tiny_model, "regex", source), **values)
        assert len(bench.jobs) > 2
        assert in_legs.tokens == whole.tokens
        assert in_legs.tokens[-1] == 2
        assert re.fullmatch(source, decode(in_legs.tokens[:-1]))

        schema = json.dumps(DIGITS | {"x-guidance": {"whitespace_flexible": False}})
        sampled = await driver.reply(grammar=compiled(tiny_model, "json", schema), temperature=1, seed=1, **values)
        assert sampled.tokens[-1] == 2
        jsonschema.validate(json.loads(decode(sampled.tokens[:-1])), DIGITS)


async def test_a_chat_without_a_limit_makes_its_tool_call_in_legs(install, tiny_model, short_legs, tmp_path):
    bench = install("1.2")
    value = "one {two} three / four five six seven eight nine ten"
    parameters = {"type": "object", "properties": {"a": {"const": value}}, "required": ["a"]}
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters | {"additionalProperties": False}}}
    template = tmp_path / "template.jinja"
    template.write_text(
        "{{ messages[0].content }}{% if tools %}{{ tools[0].function.description }}<tool_call>{% endif %}"
    )
    async with serving(tiny_model, trtllm(), chat_template=template) as api:
        bench.jobs.clear()
        reply = await api.post(
            CHAT,
            messages=[{"role": "user", "content": "Hi"}],
            tools=[tool],
            tool_choice="required",
            parallel_tool_calls=False,
            max_tokens=None,
            seed=1,
        )
    (call,) = reply["choices"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"a": value}
    assert len(bench.jobs) > 2


async def test_a_runtime_that_drops_the_mask_fails_the_request(install, tiny_model, short_legs):
    bench = install("1.2")
    async with loaded(tiny_model) as driver:
        bench.dropped.add("embedding_bias")
        reply = await driver.reply(grammar=compiled(tiny_model, "regex", "[0-9]{50}"), end_ids=[2], max_tokens=60)
        assert "mask bars" in reply.error


async def test_an_open_ended_grammar_may_end_with_any_stop_id(install, tiny_model):
    install("1.2")
    async with loaded(tiny_model) as driver:
        reply = await driver.reply(grammar=Grammar("regex", "[0-9]+"), end_ids=[2, 1], logit_bias={1: 100})
    assert reply.tokens[1:] == [1]


@pytest.mark.parametrize(
    ("kind", "source"),
    [
        ("json", '{"type": "integer"}'),
        ("json", '{"type": "array", "items": {"type": "string", "maxLength": 2}, "maxItems": 2}'),
        ("regex", "^[0-9]+/\\w?\n?$"),
        ("regex", "a*"),
        ("lark", 'start: ANY | lead "x"\nANY: /[ab<]*/\nlead[lazy]: ANY "<b"'),
        ("lark", 'start: "a" start | "b" | <[259]> /(.|\\n)*/'),
    ],
)
def test_the_vendors_form_and_the_guard_allow_just_what_the_grammar_does(kind, source):
    vocabulary = LLTokenizer("byte")
    size = vocabulary.vocab_size
    stop_ids = frozenset({257, vocabulary.eos_token})
    start = compile_grammar(kind, source, vocabulary)

    def allowed(matcher):
        return {token for token, bias in enumerate(matcher.compute_logit_bias()[:size]) if bias}

    for seed in range(3):
        choose = random.Random(seed).choice
        plain = start.deep_copy()
        wrapped = compile_grammar("lark", as_lark(Grammar(kind, source), stop_ids), vocabulary)
        output = []
        while len(output) < 8:
            expected = allowed(plain) | (stop_ids if plain.is_accepting() else set())
            assert allowed(wrapped) == expected
            assert {token for token in range(size) if GrammarGuard(start, stop_ids, output).accept([token])} == expected
            guard = GrammarGuard(start, stop_ids, output)
            guard.must_redraw = True
            assert set(guard.restrict(Request(prompt=PROMPT, max_tokens=9), size).allowed.nonzero()[0]) == expected
            if not expected - stop_ids:
                break
            output.append(choose(sorted(expected - stop_ids)))
            plain.consume_token(output[-1])
            wrapped.consume_token(output[-1])
