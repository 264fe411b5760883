"""One seed, one answer: tokens and logprobs are compared bit for bit."""

import asyncio
import random

import pytest

from slotserve.backends.cpu.library import built_levels
from slotserve.backends.model.families import read_architecture
from tests.support.checkpoints import FAMILIES, save_tiny
from tests.support.engines import cpu, generate, running_engine

PARAMS = {
    "max_tokens": 40,
    "seed": 7,
    "temperature": 0.9,
    "top_p": 0.95,
    "repetition_penalty": 1.1,
    "frequency_penalty": 0.1,
    "logprobs": 5,
}


async def assert_one_answer(folder, backend=cpu, *, chunks=(1, 7, 33, 256), **config):
    rng = random.Random(0)
    prompt = rng.choices(range(200), k=110)  # with its output, it crosses a span of the attention kernel

    async def answer(engine):
        output = await generate(engine, prompt, **PARAMS)
        return (output.tokens, output.logprobs), output.cached_tokens

    async with running_engine(backend(), folder, threads=1, kv_cache_tokens=512, **config) as engine:
        alone, cached = await answer(engine)
        assert (len(set(alone[0])) > 5, cached) == (True, 0)
        assert await answer(engine) == (alone, 96)

    for threads, chunk in enumerate(chunks, 2):
        sizes = {"threads": threads, "max_num_batched_tokens": chunk, "kv_cache_tokens": 1024}
        async with running_engine(backend(), folder, **sizes, **config) as engine:
            crowd = [
                generate(engine, rng.choices(range(200), k=rng.randint(1, 30)), max_tokens=rng.randint(5, 40), top_k=5)
                for _ in range(2 if chunk == 1 else 14)
            ]
            crowd.insert(len(crowd) // 2, answer(engine))
            assert (alone, 0) in await asyncio.gather(*crowd)

    async with running_engine(backend(), folder, kv_cache_tokens=192, **config) as engine:
        # The older rival outgrows the cache twice over, which evicts the newer sequence and then its blocks.
        _, (resumed, _) = await asyncio.gather(generate(engine, [5] * 50, max_tokens=90), answer(engine))
        assert resumed == alone
        return engine.scheduler.preemptions


async def test_the_real_model(real_model):
    assert await assert_one_answer(real_model, chunks=(7, 256)) > 0


@pytest.mark.parametrize("level", built_levels())
@pytest.mark.parametrize(
    ("family", "dtype"), [("llama", "float16"), ("qwen3_moe", "bfloat16"), ("gemma3_text", "float32")]
)
async def test_every_instruction_level(tmp_path, level, family, dtype):
    save_tiny(tmp_path, family, dtype=dtype, **FAMILIES[family])
    assert await assert_one_answer(tmp_path, lambda: cpu(isa=level)) > 0


@pytest.mark.parametrize("family", FAMILIES)
async def test_every_family(tmp_path, family):
    save_tiny(tmp_path, family, **FAMILIES[family])
    preemptions = await assert_one_answer(tmp_path, chunks=(7,))
    assert preemptions or all(window.size for window in read_architecture(tmp_path).windows)  # those free their blocks
