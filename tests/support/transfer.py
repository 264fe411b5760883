"""Drives a backend's steps by hand, to move one prompt's KV in and out of it."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import replace

import numpy as np

from slotserve.backends import LoadConfig
from slotserve.backends.runtime.synthetic import synthetic_batch
from slotserve.sampling import NumpyArrays, SamplingParams, SlotBuffer
from slotserve.server.contract.reference import Reference
from tests.support.engines import cpu

TOKENS = np.random.default_rng(0).integers(3, 200, 146).tolist()
PREFIX = 139  # more than a block of any backend, and a whole number of none
LIMITS = {"max_model_len": 256, "kv_cache_tokens": 1024, "max_num_batched_tokens": 160, "max_num_seqs": 2}


class Driver:
    """Its sequence has state 1, and blocks that run backwards from the last."""

    def __init__(self, backend, limits):
        self.backend, self.limits = backend, limits
        last = min(group.blocks for group in limits.cache_groups) - 1
        self.blocks = last - np.arange(-(-len(TOKENS) // limits.block_size), dtype=np.int32)
        assert self.blocks.min() >= 0
        self.state = np.array([1], np.int32)
        self.groups = range(len(limits.cache_groups))
        self._slots = SlotBuffer.allocate(limits.max_num_seqs, limits.max_model_len)

    async def step(self, start, end, tokens=TOKENS):
        """Runs those positions, and gives the logprob of the token after each."""
        self._slots.assign(0, SamplingParams(logprobs=0, prompt_logprobs=True), tokens)
        batch = synthetic_batch([(start, end - start)], [self.blocks], len(self.groups), tokens[start:end])
        scored = np.arange(end - start, dtype=np.int32)
        batch = replace(batch, score_at=scored, changed_slots=batch.slots, lookahead=np.zeros(1, np.int32))
        (result,) = await self.backend.step(batch, self._slots)
        return np.array([entry.logprob for entry in result.prompt_logprobs])

    async def read(self):
        """The prefix's rows in each group, and then any state."""
        kv = [(await self.backend.read_blocks(group, self.blocks))[:PREFIX] for group in self.groups]
        return [*kv, await self.backend.read_states(self.state)] if self.limits.states else kv

    async def write(self, kv):
        for group in self.groups:
            padding = ((0, len(self.blocks) * self.limits.block_size - PREFIX), (0, 0))
            await self.backend.write_blocks(group, self.blocks, np.pad(kv[group], padding))
        if self.limits.states:
            await self.backend.write_states(self.state, kv[-1])

    async def prefill(self, tokens=TOKENS):
        await self.step(0, PREFIX, tokens)
        return await self.read()

    async def go_on_from(self, kv):
        """The logprobs after the prefix, given only its KV. The cache held another prompt's before."""
        await self.step(0, PREFIX, TOKENS[::-1])
        await self.write(kv)
        return np.concatenate([await self.step(PREFIX, PREFIX + 1), await self.step(PREFIX + 1, len(TOKENS) - 1)])


@asynccontextmanager
async def driving(backend, model, **config):
    try:
        yield Driver(backend, await backend.load(LoadConfig(model=model, **LIMITS | config)))
    finally:
        await backend.close()


def expected_logprobs(model, **config):
    logits = Reference(LoadConfig(model=model, **config), LIMITS["max_model_len"]).logits(TOKENS, PREFIX + 1)
    return NumpyArrays().log_softmax(logits)[range(len(logits)), TOKENS[PREFIX + 1 :]]


def assert_same_bits(ours, theirs):
    assert [(each.dtype, each.shape, each.tobytes()) for each in ours] == [
        (each.dtype, each.shape, each.tobytes()) for each in theirs
    ]


async def assert_exchanges(backend, model, *, dtype_of_cache="float32", tolerance=1e-3, **config):
    """It and the NumPy reference each go on rightly from the other's KV, and its own comes back bit for bit."""
    windows = {name: config[name] for name in ("attention_window", "sink_tokens") if name in config}
    expected = expected_logprobs(model, **windows)
    async with driving(cpu(isa="numpy"), model, **windows) as reference, driving(backend, model, **config) as ours:
        for name in ("cache_identity", "cache_features", "state_features"):
            assert getattr(ours.limits, name) == getattr(reference.limits, name)
        own, theirs = await ours.prefill(), await reference.prefill()
        assert own[0].dtype.name == ours.limits.cache_dtype == dtype_of_cache
        for mine, wanted in zip(own, theirs, strict=True):
            assert np.linalg.norm(mine.astype(np.float32) - wanted) <= tolerance * np.linalg.norm(wanted)
        np.testing.assert_allclose(await reference.go_on_from(own), expected, atol=10 * tolerance)
        np.testing.assert_allclose(await ours.go_on_from(theirs), expected, atol=10 * tolerance)
        await ours.write(own)
        assert_same_bits(await ours.read(), own)


async def assert_keeps_order(driver):
    """Nothing is awaited until all is queued, and each read shows what came just before it."""
    backend, first = driver.backend, driver.blocks[:1]
    await driver.step(0, PREFIX, TOKENS[::-1])
    old = await backend.read_blocks(0, first)
    before = backend.read_blocks(0, first)
    step = asyncio.ensure_future(driver.step(0, PREFIX))
    await asyncio.sleep(0)  # the step begins
    after = backend.read_blocks(0, first)
    write = backend.write_blocks(0, first, np.ones_like(old))
    last = backend.read_blocks(0, first)
    await asyncio.gather(last, write, after, step, before)
    new = (await driver.prefill())[0][: len(old)]
    assert not np.array_equal(old, new)
    assert_same_bits([before.result(), after.result(), last.result()], [old, new, np.ones_like(old)])
