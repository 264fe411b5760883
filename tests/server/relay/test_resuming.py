"""A stream that is broken off again and again is, to its client, the stream that was never broken."""

import asyncio
import json
import math
import random
import re
import secrets
from itertools import chain

import anthropic
import openai
import pytest
import pytest_asyncio

from slotserve.backends import SlotResult
from slotserve.server.api import sse
from slotserve.server.api.bodies import JOURNAL_FIELD
from slotserve.server.api.journal import END, framed
from tests.server.api.test_long_waits import Gated
from tests.server.relay.rig import cut_relay
from tests.support.http import CHAT, COMPLETIONS, HI, serving, until
from tests.support.plain import save_plain
from tests.support.scripted import Answering, Scripted, call_text
from tests.support.streams import GENERATING, MESSAGES, RESPONSES, events_of, folded, folded_reply

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "minLength": 12, "maxLength": 20}, "days": {"enum": [1, 20, 300]}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
FUNCTION = {"name": "weather", "parameters": SCHEMA}
TOOLS = {
    CHAT: [{"type": "function", "function": FUNCTION}],
    RESPONSES: [{"type": "function", **FUNCTION}],
    MESSAGES: [{"name": "weather", "input_schema": SCHEMA}],
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "trip", "schema": SCHEMA}}
USAGE = {"stream_options": {"include_usage": True}}
BASES = {
    CHAT: {"messages": HI, "max_tokens": 40, **USAGE},
    COMPLETIONS: {"prompt": "once upon a time", "max_tokens": 40, **USAGE},
    RESPONSES: {"input": "Hi", "max_output_tokens": 40},
    MESSAGES: {"messages": HI, "max_tokens": 40},
}
PENALTIES = {"frequency_penalty": 1.5, "presence_penalty": 1, "repetition_penalty": 1.4}
CASES = {
    **{path: (path, {}) for path in GENERATING},
    "penalties": (COMPLETIONS, {**PENALTIES, "temperature": 0.3, "min_tokens": 30, "logit_bias": {"2": 9}}),
    "choices": (CHAT, {"n": 3, "stop": ["ab", "e"], "min_tokens": 4, "logprobs": True, "top_logprobs": 2}),
    "prompts": (COMPLETIONS, {"prompt": ["one", "two"], "n": 2, "logprobs": 1, "return_token_ids": True}),
    "echo": (COMPLETIONS, {"prompt": "a b c " * 20, "echo": True, "logprobs": 20}),
    "token ids": (CHAT, {"return_token_ids": True}),
    "rules": (COMPLETIONS, {"allowed_token_ids": list(range(70, 80)), "bad_words": ["ab", "cde"]}),
    "schema": (CHAT, {"response_format": FORMAT, "max_tokens": 200}),
    "regex": (COMPLETIONS, {"structured_outputs": {"regex": "[a-f]{9}-é{3}-[0-9]{9}"}}),
    "repeated logprobs": (RESPONSES, {"top_logprobs": 2}),
    "forced chat call": (CHAT, {"tools": TOOLS[CHAT], "tool_choice": "required", "parallel_tool_calls": False}),
    "forced response call": (RESPONSES, {"tools": TOOLS[RESPONSES], "tool_choice": "required"}),
    "forced message call": (MESSAGES, {"tools": TOOLS[MESSAGES], "tool_choice": {"type": "any"}}),
}
SPEECH = "<think>Hmm, 東京 🙂.</think>Let me look." + "".join(
    call_text("weather", city=city, days=20) for city in ("Zürich 🙂", "Kyoto")
)


def cutting(seed):
    draws = random.Random(seed)
    later = iter(lambda: (draws.choice([0, 2, 3, 4, 7, 15]), draws.randrange(300)), None)
    return chain([(2, 1)], later).__next__


def asking(path, **fields):
    return {**BASES[path], "stream": True, "seed": 7, "cache_salt": secrets.token_hex(), **fields}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def workers(plain_model):
    async with (
        serving(plain_model, threads=1, kv_cache_tokens=8192) as one,
        serving(plain_model, threads=1, kv_cache_tokens=8192, speculative="off") as other,
    ):
        yield one, other


@pytest.mark.asyncio(loop_scope="module")
@pytest.mark.parametrize("case", CASES)
async def test_a_seeded_stream_is_the_same_however_often_it_moves(workers, case):
    path, fields = CASES[case]
    one, other = workers
    async with cut_relay(one, other, max_resumes=200) as api:
        expected = await folded_reply(one.session, path, asking(path, **fields))
        api.cutter.cut = cutting(case)
        moved = await folded_reply(api.session, path, asking(path, **fields))
        assert without_cached(moved) == without_cached(expected)
        assert api.cutter.cuts
        await until(lambda: not (one.scheduler.running or other.scheduler.running))


def without_cached(reply):
    """A worker that is asked again before anything has been sent may have the prompt already."""
    names = ("cached_tokens", "cache_read_input_tokens")

    def settled(one):
        if "cache_read_input_tokens" in one:
            one["input_tokens"] += one["cache_read_input_tokens"]
        return {name: value for name, value in one.items() if name not in names}

    return json.loads(json.dumps(reply), object_hook=settled)


def speaking(model, **settings):
    backend = Answering(model, lambda _: SPEECH, delay=0.002)
    return serving(model, backend, reasoning_parser="qwen3", **settings)


@pytest.mark.parametrize("path", TOOLS)
async def test_reasoning_split_characters_and_calls_go_on_from_anywhere(plain_model, path, monkeypatch):
    fields = {"tools": TOOLS[path], "max_output_tokens" if path == RESPONSES else "max_tokens": 400}
    async with speaking(plain_model) as worker, cut_relay(worker, max_resumes=400) as api:
        expected = await folded_reply(worker.session, path, asking(path, **fields))
        assert all(word in json.dumps(expected, ensure_ascii=False) for word in ("東京 🙂", "Kyoto", "call_"))
        monkeypatch.setattr(sse, "MAX_SILENCE", 0.004)  # so keep-alives, which a response numbers, fall in between
        monkeypatch.setattr(random, "uniform", lambda *_: 0)  # the relay's pauses
        api.cutter.cut = lambda: (4, 1)
        assert await folded_reply(api.session, path, asking(path, **fields)) == expected
        assert api.cutter.cuts > 5


async def test_the_vendors_clients_see_one_reply(plain_model):
    async with speaking(plain_model) as worker, cut_relay(worker) as api:
        api.cutter.cut = lambda: (25, 40)
        cities = ["Zürich 🙂", "Kyoto"]
        async with openai.AsyncOpenAI(base_url=f"{api.server.url}/v1", api_key="-", max_retries=0) as client:
            async with client.responses.stream(model="", input="Hi", tools=TOOLS[RESPONSES]) as stream:
                response = await stream.get_final_response()
            assert [json.loads(item.arguments)["city"] for item in response.output[2:]] == cities
        async with anthropic.AsyncAnthropic(base_url=api.server.url, api_key="-", max_retries=0) as client:
            async with client.messages.stream(model="", messages=HI, max_tokens=400, tools=TOOLS[MESSAGES]) as stream:
                message = await stream.get_final_message()
            assert [block.input["city"] for block in message.content[2:]] == cities
        assert api.cutter.cuts >= 2


@pytest.mark.parametrize("settings", [{}, {"seed": 5}])
async def test_a_seed_that_a_worker_drew_moves_with_the_stream(plain_model, settings):
    backends = [Scripted(plain_model, "abc", delay=0.005) for _ in range(2)]
    async with (
        serving(plain_model, backends[0], **settings) as one,
        serving(plain_model, backends[1], seed=6) as other,
        cut_relay(one, other) as api,
    ):
        api.cutter.cut = iter([(3, 0), (math.inf, 0)]).__next__
        await folded_reply(api.session, CHAT, asking(CHAT, seed=None))
        first, second = (backend.rows[0] for backend in backends)
        assert first.seed == second.seed
        assert first.length == first.prompt_length == second.prompt_length < second.length


async def test_usage_counts_what_the_first_worker_had_cached(plain_model):
    async with serving(plain_model, Scripted(plain_model, "abc", delay=0.005)) as worker, cut_relay(worker) as api:
        body = asking(COMPLETIONS, prompt="a b c " * 40)
        api.cutter.cut = iter([(3, 0), (math.inf, 0)] * 2).__next__
        usages = [(await folded_reply(api.session, COMPLETIONS, body))["usage"] for _ in range(2)]
        cached = [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages]
        assert cached == [0, (usages[0]["prompt_tokens"] - 1) // 16 * 16]


async def test_a_workers_cache_hits_count_only_the_prompt(plain_model):
    async with serving(plain_model, Scripted(plain_model, "abc", delay=0.005)) as worker, cut_relay(worker) as api:
        api.cutter.cut = iter([(40, 0), (math.inf, 0)]).__next__
        reply = await folded_reply(api.session, COMPLETIONS, asking(COMPLETIONS, prompt="a", max_tokens=80))
        metrics = await (await worker.session.get("/metrics")).text()
        hits = float(re.search(r"^vllm:prefix_cache_hits_total\S* (\S+)", metrics, re.MULTILINE)[1])
        assert hits <= reply["usage"]["prompt_tokens"]


async def test_beams_and_whole_replies_start_over(plain_model):
    async with serving(plain_model, threads=1, kv_cache_tokens=8192) as worker, cut_relay(worker) as api:
        beams = {"use_beam_search": True, "n": 3, "max_tokens": 6}
        for fields, cut in ((beams, (1, 700)), ({"stream": False, "stream_options": None}, (0, 100))):
            expected = await folded_reply(worker.session, CHAT, asking(CHAT, **fields))
            api.cutter.cut = iter([cut, (math.inf, 0)]).__next__
            moved = await folded_reply(api.session, CHAT, asking(CHAT, **fields))
            assert without_cached(moved) == without_cached(expected)
        assert api.cutter.cuts == 2


@pytest.mark.parametrize("path", GENERATING)
async def test_a_worker_that_would_change_the_text_is_passed_over(plain_model, tmp_path, path):
    folder = save_plain(tmp_path)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["1"], vocabulary["2"] = vocabulary["2"], vocabulary["1"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    async with (
        serving(plain_model, Scripted(plain_model, "123", delay=0.005), served_model_name="m") as one,
        serving(folder, Scripted(folder, "123"), served_model_name="m") as other,
        cut_relay(one, other) as api,
    ):
        expected = await folded_reply(one.session, path, asking(path))
        api.cutter.cut = iter([(3, 0), (math.inf, 0), (math.inf, 0)]).__next__
        assert await folded_reply(api.session, path, asking(path)) == expected
        assert len(api.cutter.bodies) == 3


@pytest.mark.parametrize("path", GENERATING)
async def test_a_stopping_worker_hands_its_requests_over(plain_model, path):
    slow, fast = (Scripted(plain_model, "abc", delay=delay) for delay in (0.005, 0))
    async with serving(plain_model, slow) as one, serving(plain_model, fast) as other, cut_relay(one, other) as api:
        long = {"max_output_tokens" if path == RESPONSES else "max_tokens": 300}
        for fields in (long, {**long, "stream": False, "stream_options": None}):
            one.server.state.handing_over = one.server.state.draining = one.server.state.refusing = False
            expected = await folded_reply(other.session, path, asking(path, **fields))
            reading = asyncio.create_task(folded_reply(api.session, path, asking(path, **fields)))
            await until(lambda: any(len(sequence.output) > 3 for sequence in one.scheduler.running.values()))
            await one.server.drain()
            assert await reading == expected
            assert (fast.rows[-1].length > fast.rows[-1].prompt_length) == fields.get("stream", True)
        assert one.server.state.model.engine.stats.steps < 300


async def test_without_hand_over_it_finishes_them(plain_model):
    backend = Scripted(plain_model, "abc", delay=0.005)
    async with serving(plain_model, backend, hand_over=False) as worker, cut_relay(worker) as api:
        reading = asyncio.create_task(folded_reply(api.session, CHAT, asking(CHAT)))
        await until(lambda: backend.rows)
        await worker.server.drain()
        assert (await reading)["usage"]["completion_tokens"] == 40
        assert len(api.cutter.bodies) == 1


ORIGIN = '[1,"ab",5]'


@pytest.mark.parametrize(
    ("journal", "why"),
    [
        ('[2,"ab",5]', "another version"),
        (f"{ORIGIN} [0,", "damaged"),
        (f"{ORIGIN} [0,[[0,[-1]]]]", "damaged"),
        (f"{ORIGIN} [0,[[0,[99999]]]]", "a token that this model lacks"),
        (f"{ORIGIN} [0,[[1,[70]]]]", "another request's"),
        (f"{ORIGIN} [0,[[0,{json.dumps([70] * 40).replace(' ', '')}]]]", "room for 40"),
        (f'{ORIGIN} [0,[[0,[70],"stop"],[0,[70]]]]', "after its end"),
        (f"{ORIGIN} [1,[[0,[70]]]]", "another text"),
        (f'{ORIGIN} [0,[[0,[70,70],null,"1",0,[[-1.0]]]]]', "damaged"),
        (f"{ORIGIN} [0,[[0,[{'7,' * 2**19}7]]]]", "over the limit"),
    ],
    ids=lambda value: value[:30],
)
async def test_a_bad_journal_is_refused_and_harms_nothing(plain_model, journal, why):
    async with serving(plain_model, Scripted(plain_model, "abc")) as api:
        error = await api.error(CHAT, status=409, **asking(CHAT), **{JOURNAL_FIELD: journal})
        assert (error["code"], why in error["message"]) == ("cannot_resume", True), error
        assert (await api.error(CHAT, **asking(CHAT), **{JOURNAL_FIELD: 5}))["param"] == JOURNAL_FIELD
        async with api.session.post(CHAT, json=asking(CHAT)) as response:
            assert folded(CHAT, events_of(await response.text()))["usage"]["completion_tokens"] == 40


def resuming(*portions, **fields):
    """A chat whose journal has these portions. Their token 3 gives no text."""
    return {**asking(CHAT, **fields), JOURNAL_FIELD: f"{ORIGIN} [0,[{','.join(portions)}]]"}


async def test_a_full_queue_takes_a_stream_that_has_begun_and_counts_only_its_open_choices(plain_model):
    backend = Gated(plain_model, "abc", max_num_seqs=1)
    async with serving(plain_model, backend, max_queue=1) as api:
        admission, readers = api.server.state.model.admission, []
        for body, open_ones in ((asking(CHAT), 1), (asking(CHAT), 2), (resuming('[0,[3],"stop"]', "[1,[3]]", n=2), 3)):
            readers.append(asyncio.create_task(api.session.post(CHAT, json=body)))
            await until(lambda open_ones=open_ones: len(api.scheduler.running) + admission.waiting == open_ones)
            await until(lambda: api.scheduler.running)
        await api.error(CHAT, status=429, **asking(CHAT))
        await api.error(CHAT, status=429, **resuming("[0,[3]]"))
        backend.gate.set()
        for response in await asyncio.gather(*readers):
            assert "[DONE]" in await response.text()


async def test_a_backend_that_refuses_to_go_on_after_a_keep_alive_leaves_it_to_another(plain_model, monkeypatch):
    class Refusing(Gated):
        async def step(self, batch, slots):
            results = await super().step(batch, slots)
            return [SlotResult(result.slot, error="no", caller_at_fault=True) for result in results]

    monkeypatch.setattr(sse, "MAX_SILENCE", 0.01)
    async with serving(plain_model, backend := Refusing(plain_model, "abc")) as api:
        for body, is_final in ((resuming("[0,[3]]"), False), ({**asking(CHAT), JOURNAL_FIELD: ""}, True)):
            backend.gate.clear()
            async with api.session.post(CHAT, json=body) as response:
                backend.gate.set()
                assert (await response.read()).endswith(framed(END)) == is_final


async def test_a_plugin_that_keeps_its_own_cache_is_given_no_output(plain_model):
    async with serving(plain_model, Scripted(plain_model, "abc", cache_groups=())) as api:
        body = {**asking(CHAT, cache_salt=None), JOURNAL_FIELD: f"{ORIGIN} [0,[[0,[70]]]]"}
        assert "cannot start from" in (await api.error(CHAT, status=409, **body))["message"]
