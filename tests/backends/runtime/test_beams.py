import asyncio
from dataclasses import replace

import pytest
import torch

from slotserve.sampling import InvalidParameterError, SamplingParams
from slotserve.server.engine import Job, JobError
from slotserve.server.engine.beams import search_beams
from tests.support.checkpoints import FAMILIES, oracle_logprobs, save_tiny
from tests.support.engines import cpu, generate, running_engine
from tests.support.http import CHAT, COMPLETIONS, HI, connect, serving, until
from tests.support.plain import save_plain

PROMPT = list(range(10, 55))


async def beams(engine, width, length_penalty=1.0, **params):
    with search_beams(engine, [Job(PROMPT, SamplingParams(**params))], width, length_penalty) as stream:
        return sorted([output async for outputs in stream for output in outputs], key=lambda output: output.index)


def oracle_beams(model, prompt, width, ends, **options):
    rows = model.generate(
        torch.tensor([prompt]),
        num_beams=width,
        num_return_sequences=width,
        do_sample=False,
        eos_token_id=ends,
        pad_token_id=ends[0],
        **options,
    )[:, len(prompt) :].tolist()
    return [row[: next((index + 1 for index, token in enumerate(row) if token in ends), None)] for row in rows]


@pytest.mark.parametrize(("width", "penalty", "least"), [(2, 1.0, 0), (4, 0.0, 0), (5, 2.0, 0), (3, -0.5, 6)])
async def test_beams_equal_transformers(tmp_path, backend, width, penalty, least):
    oracle = save_tiny(tmp_path, "gemma3_text", **FAMILIES["gemma3_text"])
    ends = oracle_beams(oracle, PROMPT, 2, [0], max_new_tokens=5)[0][3:]  # so that beams really do end early
    async with running_engine(backend(), tmp_path, end_ids=frozenset(ends)) as engine:
        outputs = await beams(engine, width, penalty, max_tokens=24, min_tokens=least)
        assert engine.scheduler.cache.usage == 0
    expected = oracle_beams(
        oracle, PROMPT, width, ends, max_new_tokens=24, min_new_tokens=least, length_penalty=penalty
    )
    assert [output.tokens for output in outputs] == expected
    for output in outputs:
        rows = oracle_logprobs(oracle, PROMPT + output.tokens)[len(PROMPT) - 1 : -1]
        assert output.cumulative_logprob == pytest.approx(rows[range(len(rows)), output.tokens].sum(), abs=2e-3)


@pytest.mark.parametrize(
    ("width", "stops", "least", "most"),
    [(16, 5, 1, 1), (16, 256, 1, 1), (16, 256, 2, 4), (4, 200, 0, 5), (16, 30, 0, 3)],
)
async def test_beams_see_past_any_number_of_likely_stop_ids(tmp_path, backend, width, stops, least, most):
    oracle = save_tiny(tmp_path, "llama", vocab_size=300)
    ends = (-oracle_logprobs(oracle, PROMPT)[-1]).argsort()[:stops].tolist()
    async with running_engine(backend(), tmp_path) as engine:
        outputs = await beams(
            engine, width, 2.0, max_tokens=most, min_tokens=least, stop_token_ids=frozenset(ends), logprobs=2
        )
    expected = oracle_beams(oracle, PROMPT, width, ends, max_new_tokens=most, min_new_tokens=least, length_penalty=2.0)
    assert [output.tokens for output in outputs] == expected
    for output in outputs:
        assert [len(entry.top) for entry in output.logprobs] == [2] * len(output.tokens)


async def test_more_beams_than_there_are_outputs_is_the_callers_fault(tmp_path):
    save_tiny(tmp_path, "llama")
    async with running_engine(cpu(), tmp_path) as engine:
        params = {"max_tokens": 1, "min_tokens": 1, "stop_token_ids": frozenset(range(200))}
        assert sorted(beam.tokens for beam in await beams(engine, 3, **params)) == [[200], [201], [202]]
        with pytest.raises(InvalidParameterError, match="only 3 beams") as caught:
            await beams(engine, 4, **params)
    assert caught.value.param == "n"


async def test_more_beams_than_there_are_outputs_gets_a_400(tmp_path):
    body = {"prompt": PROMPT, "use_beam_search": True, "max_tokens": 1, "min_tokens": 1}
    async with serving(save_plain(tmp_path, vocab_size=203), max_model_len=64) as api:
        body["stop_token_ids"] = list(range(200))
        error = await api.error(COMPLETIONS, **body, n=4)
        assert len((await api.post(COMPLETIONS, **body, n=3))["choices"]) == 3
    assert (error["type"], error["param"]) == ("invalid_request_error", "n")
    assert "only 3 beams" in error["message"]


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda entry: [], JobError, "IndexError"),
        (lambda entry: [entry._replace(top=entry.top[:2])], InvalidParameterError, "too few logprobs"),
    ],
)
async def test_a_round_that_fails_ends_only_its_own_request(tmp_path, spoil, error, message):
    class Spoiling(type(cpu())):
        async def step(self, batch, slots):
            results = await super().step(batch, slots)
            return [replace(one, logprobs=spoil(one.logprobs[0])) if one.logprobs else one for one in results]

    save_tiny(tmp_path, "llama")
    async with running_engine(Spoiling(), tmp_path) as engine:
        neighbour = asyncio.create_task(generate(engine, [1], max_tokens=30))
        with pytest.raises(error, match=message):
            await beams(engine, 4)
        assert len((await neighbour).tokens) == 30


class Counting(type(cpu())):
    def __init__(self):
        super().__init__()
        self.sizes, self.copies = [], 0

    async def step(self, batch, slots):
        self.sizes.append(len(batch.tokens))
        self.copies += len(batch.block_copies)
        return await super().step(batch, slots)


async def test_beams_share_blocks_and_batch_beside_other_requests(tmp_path):
    save_tiny(tmp_path, "llama")
    async with running_engine(counting := Counting(), tmp_path) as engine:
        alone, _ = await asyncio.gather(beams(engine, 4, max_tokens=30), generate(engine, [1], max_tokens=30))
    assert counting.sizes == [len(PROMPT) + 1] + [4 + 1] * 29, "a beam recomputed something, or missed a step"
    assert counting.copies > 100
    async with running_engine(cpu(), tmp_path, kv_cache_tokens=128, max_num_seqs=3) as engine:
        squeezed, _ = await asyncio.gather(beams(engine, 4, max_tokens=30), generate(engine, [1], max_tokens=90))
    assert [(beam.tokens, beam.cumulative_logprob) for beam in squeezed] == [
        (beam.tokens, beam.cumulative_logprob) for beam in alone
    ]


async def test_beams_share_their_last_block_even_in_a_tight_cache(tmp_path):
    save_tiny(tmp_path, "llama")
    async with running_engine(counting := Counting(), tmp_path, kv_cache_tokens=512) as engine:
        with search_beams(engine, [Job([7] * 300, SamplingParams(max_tokens=10))], 3, 1.0) as stream:
            await anext(stream)
    assert sum(counting.sizes) == 300 + 3 * 9


async def test_choices_compute_their_prompt_once(tiny_model):
    async with serving(tiny_model, counting := Counting(), speculative="off") as api:
        reply = await api.post(COMPLETIONS, prompt=PROMPT, n=5, max_tokens=1, seed=3)
    assert (counting.sizes, counting.copies) == ([len(PROMPT), 4], 4)
    assert len({choice["text"] for choice in reply["choices"]}) == 5


async def test_the_real_model_through_the_api(real_server, oracle):
    model, tokenizer = oracle
    prompt = tokenizer.apply_chat_template(HI, add_generation_prompt=True).input_ids
    expected = tokenizer.batch_decode(oracle_beams(model, prompt, 3, [2], max_new_tokens=14), skip_special_tokens=True)
    async with connect(real_server.url) as api:
        body = {"messages": HI, "use_beam_search": True, "n": 3, "max_tokens": 14}
        choices = (await api.post(CHAT, **body, logprobs=True))["choices"]
        deltas = [chunk["choices"][0]["delta"] for chunk in await api.stream(CHAT, **body)]
        streamed = [delta["content"] for delta in deltas if delta.get("content")]
        for name, value in {"top_p": 0.5, "temperature": 0.7, "stop": "a", "n": 17, "length_penalty": 99}.items():
            assert (await api.error(CHAT, **body | {name: value}))["param"] == name
    assert [choice["message"]["content"] for choice in choices] == streamed == expected
    for choice in choices:
        assert choice["cumulative_logprob"] == pytest.approx(
            sum(entry["logprob"] for entry in choice["logprobs"]["content"])
        )


async def test_a_search_stops_when_its_client_leaves(tiny_model):
    async with serving(tiny_model, counting := Counting()) as api:
        request = asyncio.create_task(api.post(CHAT, messages=HI, use_beam_search=True, n=16, ignore_eos=True))
        await until(lambda: len(counting.sizes) > 3)
        request.cancel()
        await until(lambda: not (api.scheduler.running or api.scheduler.waiting))
        assert (len(counting.sizes) < 500, api.scheduler.cache.usage) == (True, 0)
