import asyncio

import numpy as np

from .checkpoints import oracle_logprobs
from .engines import generate, running_engine


async def assert_matches_transformers(backend, folder, oracle, *, tolerance=5e-4, lengths=(150, 9), **config):
    """Prompts read in ragged chunks, then decoding, all in mixed batches and well past any window."""
    rng = np.random.default_rng(0)
    prompts = [rng.integers(oracle.config.get_text_config().vocab_size, size=length).tolist() for length in lengths]
    config = {"max_num_batched_tokens": 37, "kv_cache_tokens": 1024, **config}
    params = {"max_tokens": 12, "seed": 1, "logprobs": 5, "prompt_logprobs": True}
    async with running_engine(backend, folder, **config) as engine:
        outputs = await asyncio.gather(*(generate(engine, prompt, **params) for prompt in prompts))
    for prompt, output in zip(prompts, outputs, strict=True):
        tokens = prompt + output.tokens
        rows = oracle_logprobs(oracle, tokens)[:-1]
        for row, token, entry in zip(rows, tokens[1:], [*output.prompt_logprobs, *output.logprobs], strict=True):
            ids, logprobs = zip(*entry.top, (token, entry.logprob), strict=True)
            np.testing.assert_allclose(logprobs, row[list(ids)], atol=tolerance, rtol=0)
            np.testing.assert_allclose(logprobs[:5], np.sort(row)[:-6:-1], atol=tolerance, rtol=0)
