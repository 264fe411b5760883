"""`allowed_token_ids`, `bad_words` and thinking budgets, on a random model that is pushed to break them."""

import asyncio
import json
import re

import numpy as np
import pytest
import tokenizers

from slotserve.backends import Capability
from slotserve.sampling import SamplingParams
from slotserve.sampling.token_rules import RuleFollower
from slotserve.server.service.request import Request
from slotserve.server.service.token_rules import RuleWriter
from slotserve.server.text.chat import Conversation
from tests.server.text.test_reply_formats import THINKERS
from tests.support.device import RunningAhead
from tests.support.http import CHAT, COMPLETIONS, HI, serving
from tests.support.plain import END_ID, TEMPLATE, save_plain
from tests.support.replies import Family
from tests.support.scripted import Scripted

SCHEMA = {
    "type": "object",
    "properties": {"on": {"type": "boolean"}},
    "required": ["on"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def thinker(tmp_path_factory, plain_model):
    """A model whose template opens its reasoning, and its tokenizer."""
    tokenizer = tokenizers.Tokenizer.from_file(str(plain_model / "tokenizer.json"))
    tokenizer.add_tokens(["<think>", "</think>"])
    folder = save_plain(tmp_path_factory.mktemp("thinker"), vocab_size=tokenizer.get_vocab_size())
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE + "<think>")
    return folder, tokenizer


def ids_of(reply):
    return [choice["token_ids"] for choice in reply["choices"]]


@pytest.mark.parametrize("tokens", ["special", "added", None])
@pytest.mark.parametrize("name", THINKERS)
def test_a_budget_ends_each_formats_reasoning_between_characters(tmp_path, name, tokens):
    template, thought, answer = THINKERS[name]
    family = Family(tmp_path, template, tokens)
    size = family.text.tokenizer.inner.get_vocab_size()
    limits = Scripted(tmp_path, "a", capabilities=frozenset({Capability.TOKEN_RULES})).limits
    opening = family.ids(thought.partition("%s")[0].rstrip("\n"))

    def followed(budget, wanted, then):
        """The reply of a model that writes `wanted`, and goes on with `then` if it is interrupted."""
        request = Request(inputs=[Conversation(messages=HI)], input_field="", sampling={}, thinking_budget=budget)
        reasoning = family.text.chat.reasoning_after(family.asked)
        rules = RuleWriter(request, family.text, limits, "").rules_for(
            family.asked, SamplingParams(max_tokens=99), reasoning
        )
        follower, output = RuleFollower(rules), []
        while wanted:
            bits = np.full(-(-size // 8), 0xFF, np.uint8)
            follower.restrict(bits, np.array(output, np.int32), size)
            allowed = np.flatnonzero(np.unpackbits(bits, bitorder="little")).tolist()
            token, wanted = (allowed[0], then) if len(allowed) == 1 else (wanted[0], wanted[1:])
            assert token in allowed
            output.append(token)
        return [piece[:2] for piece in family.read(output).pieces]

    four = family.ids(answer % "Four, and a long answer.")
    said = ("text", "Four, and a long answer.")
    assert followed(3, opening + family.ids("abcdef"), four) == [("reasoning", "abc"), said]
    assert followed(3, opening + family.ids("ab你好"), four) == [("reasoning", "ab你"), said]
    assert followed(0, opening + family.ids("abcdef"), four) == [said]
    assert followed(3, four, []) == [said]
    for budget in range(2, 7):  # the model ends it by itself, around the time that it would be made to
        assert followed(budget, family.ids(thought % "a") + four, four) == [("reasoning", "a"), said]


async def test_a_budget_goes_with_tools_formats_and_both_apis(thinker):
    folder, tokenizer = thinker
    end, letter = tokenizer.token_to_id("</think>"), tokenizer.token_to_id("q")
    body = {"messages": HI, "max_tokens": 150, "seed": 1, "thinking_token_budget": 5, "return_token_ids": True}
    body["logit_bias"] = {str(letter): 100}
    tools = [{"function": {"name": "light", "parameters": SCHEMA}}]
    async with serving(folder) as api:
        free = await api.post(CHAT, **body | {"max_tokens": 8})
        assert ids_of(free) == [[letter] * 5 + [end, letter, letter]]
        raw = await api.post(COMPLETIONS, **body | {"max_tokens": 8, "prompt": "<think>"})
        assert ids_of(raw) == ids_of(free)
        endless = await api.post(CHAT, **body | {"max_tokens": 8, "thinking_token_budget": -1})
        assert ids_of(endless) == [[letter] * 8]

        message = (await api.post(CHAT, **body, guided_json=SCHEMA))["choices"][0]["message"]
        assert (message["reasoning"], json.loads(message["content"]).keys()) == ("qqqqq", {"on"})
        reply = await api.post(CHAT, **body, tools=tools, tool_choice="required", parallel_tool_calls=False)
        message = reply["choices"][0]["message"]
        assert (message["reasoning"], message["tool_calls"][0]["function"]["name"]) == ("qqqqq", "light")

        asked = {"messages": HI, "max_tokens": 12, "temperature": 0}
        for budget, kinds in ((99, ["thinking"]), (4, ["thinking", "text"])):
            reply = await api.post("/v1/messages", **asked, thinking={"type": "enabled", "budget_tokens": budget})
            assert [block["type"] for block in reply["content"]] == kinds


async def test_rules_hold_and_give_the_same_tokens_however_the_engine_runs(thinker):
    folder, tokenizer = thinker
    allowed = [tokenizer.token_to_id(letter) for letter in "xqz"]
    body = {"max_tokens": 40, "seed": 3, "n": 4, "temperature": 5, "return_token_ids": True}
    body |= {"prompt": "<think>", "allowed_token_ids": allowed, "bad_words": ["z", "qq", " xxx"]}

    async def replies(backend=None, **settings):
        async with serving(folder, backend, **settings) as api:
            return await asyncio.gather(
                api.post(COMPLETIONS, **body),
                api.post(COMPLETIONS, **body, thinking_token_budget=7),
                api.post(COMPLETIONS, **body, guided_regex="[a-z]{50}"),
                api.post(COMPLETIONS, prompt="a", seed=1, return_token_ids=True),
            )

    plain, bounded, formatted, free = expected = await replies(speculative="off")
    for choice in (*plain["choices"], *formatted["choices"]):
        assert re.fullmatch("[xq]{40}", choice["text"])
        assert ("qq" in choice["text"], "xxx" in choice["text"], "xx" in choice["text"]) == (False, False, True)
    assert {ids.index(tokenizer.token_to_id("</think>")) for ids in ids_of(bounded)} == {7}
    assert not set(ids_of(free)[0]) <= set(allowed)
    ahead = RunningAhead()
    for others in (await replies(ahead, speculative="off"), await replies(kv_cache_tokens=160)):
        assert list(map(ids_of, others)) == list(map(ids_of, expected))
    assert ahead.pending


async def test_what_cannot_be_honoured_is_refused_by_name(thinker):
    folder, tokenizer = thinker
    good = {"allowed_token_ids": [END_ID], "bad_words": ["a"], "thinking_token_budget": 1}
    async with serving(folder) as api:
        for name, value in (
            ("allowed_token_ids", [10**6]),
            ("allowed_token_ids", [-1]),
            ("bad_words", ["a"] * 1025),
            ("bad_words", ["a" * 129]),
            ("thinking_token_budget", -2),
        ):
            assert (await api.error(CHAT, messages=HI, **{name: value}))["param"] == name
        for name, value in good.items():
            assert (await api.error(CHAT, messages=HI, use_beam_search=True, **{name: value}))["param"] == name
        error = await api.error(CHAT, messages=HI, allowed_token_ids=[tokenizer.token_to_id("a")], bad_words=["a"])
        assert "leave no token" in error["message"]
    async with serving(folder, Scripted(folder, "a")) as api:
        for name, value in good.items():
            error = await api.error(CHAT, messages=HI, **{name: value})
            assert (error["param"], "does not support" in error["message"]) == (name, True)
        await api.post("/v1/messages", messages=HI, max_tokens=3, thinking={"type": "enabled", "budget_tokens": 1})
