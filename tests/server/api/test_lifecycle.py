import asyncio
import json
import shutil

import openai
import pytest

from slotserve.backends import Capability, SlotResult
from slotserve.backends.interface import GENERATION
from tests.support.http import CHAT, COMPLETIONS, HI, serving, until
from tests.support.scripted import Scripted


async def test_every_sampling_field_reaches_its_slot(real_model):
    fields = {
        "temperature": 0.5,
        "top_k": 9,
        "top_p": 0.75,
        "min_p": 0.125,
        "repetition_penalty": 1.5,
        "frequency_penalty": 0.25,
        "presence_penalty": -0.5,
        "min_tokens": 2,
        "max_tokens": 3,
        "ignore_eos": True,
        "seed": 11,
        "temp_scaled_logprobs": True,
        "top_p_normalized_logprobs": True,
    }
    async with serving(real_model, backend := Scripted(real_model, "a")) as api:
        await api.post(COMPLETIONS, prompt=[5, 6], logit_bias={"8": 4}, stop_token_ids=[9], logprobs=3, **fields)
    (row,) = backend.rows
    assert {name: getattr(row, name) for name in fields} == fields
    assert (row.bias_ids[0], row.bias_values[0], row.stop_ids[: row.stop_count], row.logprob_count) == (8, 4, [9], 3)


async def test_the_models_generation_defaults_apply_unless_overridden(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    defaults = {"temperature": 0.5, "top_k": 20, "max_new_tokens": 5, "eos_token_id": [2, 0]}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    async with serving(folder, backend := Scripted(folder, "a")) as api:
        await api.post(CHAT, messages=HI, top_k=3)
    (row,) = backend.rows
    assert (row.temperature, row.top_k, row.max_tokens, list(row.stop_ids[: row.stop_count])) == (0.5, 3, 5, [0, 2])


async def test_a_character_is_never_split_between_chunks(real_model):
    async with serving(real_model, Scripted(real_model, "龘🦩é<|im_end|>", delay=0.002)) as api:
        chunks = await api.stream(CHAT, messages=HI)
        cut_short = await api.post(CHAT, messages=HI, max_tokens=1)
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == "龘🦩é"
    assert cut_short["choices"][0]["message"]["content"] == "�"


@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_that_leaves_frees_its_slot_or_its_place_in_the_queue(real_model, stream):
    async def request():
        await api.post(CHAT, messages=HI, max_tokens=4000, stream=stream)

    async with serving(real_model, Scripted(real_model, "a", delay=0.05, max_num_seqs=1)) as api:
        running = asyncio.create_task(request())
        await until(lambda: api.scheduler.running)
        queued = asyncio.create_task(request())
        await until(lambda: api.scheduler.waiting)
        queued.cancel()
        await until(lambda: not api.scheduler.waiting)
        assert api.scheduler.cache.usage > 0
        running.cancel()
        await until(lambda: not api.scheduler.running)
        assert api.scheduler.cache.usage == 0


async def test_prompts_near_the_caches_size_finish_or_are_refused(tiny_model):
    async def attempt(length):
        async with api.session.post(COMPLETIONS, json={"prompt": [length] * length, "ignore_eos": True}) as response:
            return response.status, (await response.json()).get("usage", {}).get("total_tokens")

    async with serving(tiny_model, kv_cache_tokens=256) as api:
        assert await asyncio.gather(*map(attempt, range(240, 258))) == [(200, 256)] * 16 + [(400, None)] * 2
        reply = await api.post(CHAT, messages=HI, ignore_eos=True)
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (256, "length")


class FailsSeedOne(Scripted):
    async def step(self, batch, slots):
        def doomed(slot):
            return slots.seed[slot] == 1 and slots.length[slot] - slots.prompt_length[slot] == 3

        results = await super().step(batch, slots)
        return [SlotResult(result.slot, error="bad luck") if doomed(result.slot) else result for result in results]


async def test_a_failure_mid_stream_raises_in_the_client_and_spares_the_others(real_model):
    async def read(seed):
        stream = await client.completions.create(model="", prompt="a", seed=seed, max_tokens=9, stream=True)
        return "".join([chunk.choices[0].text async for chunk in stream])

    async with (
        serving(real_model, FailsSeedOne(real_model, "b", delay=0.01)) as api,
        openai.AsyncOpenAI(base_url=f"{api.server.url}/v1", api_key="none", max_retries=0) as client,
    ):
        failed, spared = await asyncio.gather(read(1), read(2), return_exceptions=True)
        await api.error(COMPLETIONS, status=500, prompt="a", seed=1)
    assert (type(failed), str(failed), spared) == (openai.APIError, "bad luck", "b" * 9)


async def test_what_the_backend_lacks_is_refused_naming_both(real_model):
    lacking = Scripted(real_model, "a", capabilities=GENERATION - {Capability.MIN_P}, max_output_len=4)
    async with serving(real_model, lacking) as api:
        assert (await api.error(CHAT, messages=HI, min_p=0.1))[
            "message"
        ] == "the Scripted backend does not support min_p"
        assert (await api.error(CHAT, messages=HI, max_tokens=5))["param"] == "max_tokens"
        assert (await api.post(CHAT, messages=HI))["usage"]["completion_tokens"] == 4
