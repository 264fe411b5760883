"""Context parallelism: its arithmetic, then threads as ranks behind the engine, then processes."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch

from slotserve.backends import LoadConfig, Speculation
from slotserve.backends.runtime.context_share import ContextShare
from slotserve.backends.runtime.runner import Runner
from slotserve.backends.torch import TorchBackend
from slotserve.backends.torch.ops import TorchOps
from slotserve.backends.torch.parallel.layout import Layout
from slotserve.backends.torch.partial_attention import AllRanks, PortablePartial
from slotserve.sampling import SamplingParams
from slotserve.server.contract.rig import complete
from slotserve.server.engine import Job
from slotserve.server.engine.beams import search_beams
from tests.support.agreement import assert_matches_transformers
from tests.support.attention import VARIANTS, assert_attention_matches
from tests.support.checkpoints import oracle_logprobs
from tests.support.engines import cpu, generate, running_engine
from tests.support.quantized import save_awq

from .helpers import on_cpu
from .planted import MixedParts
from .test_shards import load_layout
from .test_startup import refusal

ONE_KV_HEAD = {"num_key_value_heads": 1}


def sizes(tensor, context, interleave=1, **others):
    return {
        "tensor_parallel_size": tensor,
        "decode_context_parallel_size": context,
        "cp_kv_cache_interleave_size": interleave,
        **others,
    }


@pytest.mark.parametrize("ranks", [1, 2, 3, 8])
@pytest.mark.parametrize("interleave", [1, 4, 16])
def test_runs_are_dealt_out_in_turn(ranks, interleave):
    positions = np.arange(300)
    owners = np.resize(np.repeat(range(ranks), interleave), len(positions))
    for rank in range(ranks):
        share, own = ContextShare(ranks, rank, interleave), owners == rank
        np.testing.assert_array_equal(share.holds(positions), own)
        np.testing.assert_array_equal(share.count_before(positions), own.cumsum() - own)
        np.testing.assert_array_equal(share.position(np.arange(own.sum())), positions[own])


class Stale(PortablePartial):
    def allocate(self, blocks):
        super().allocate(blocks)
        self.keys.fill_(torch.nan)
        self.values.fill_(torch.nan)


@pytest.mark.parametrize("variant", [name for name in VARIANTS if name != "encoder"])
@pytest.mark.parametrize(("ranks", "interleave"), [(2, 1), (3, 4), (8, 16)])
def test_merged_parts_match_the_reference_whatever_the_cache_held(variant, ranks, interleave):
    ops = TorchOps(torch.device("cpu"), "float32")
    ops.share_context(ContextShare(ranks, 0, interleave))
    stale = partial(Stale, block_size=16, device=ops.device, dtype=ops.dtype)
    ops.attention = partial(AllRanks, stale, ops.context_share)
    assert_attention_matches(ops, ops.weight, torch.Tensor.numpy, variant, head_size=8)


class ThreadRunner(Runner):
    def __init__(self, shards, max_tokens, max_logit_rows):
        super().__init__(shards[0], max_tokens, max_logit_rows)
        self.runners = [Runner(shard, max_tokens, max_logit_rows) for shard in shards]
        self.copies = self.drafts = 0

    def allocate(self, blocks):
        for runner in self.runners:
            runner.allocate(blocks)

    def copy_blocks(self, copies):
        self.copies += len(copies)
        for runner in self.runners:
            runner.copy_blocks(copies)

    def forward(self, batch, *args, **options):
        self.drafts += len(batch.draw_at) > len(batch.slots)
        self.hidden = self.together(lambda runner: runner.forward(batch, *args, **options), self.runners)
        return self.hidden[0]

    def head(self, hidden, rows):
        first_stage = self.runners[: self.model.layout.tp_size]
        return self.together(lambda runner, own: runner.head(own, rows), first_stage, self.hidden)[0]

    def together(self, call, *each):
        with ThreadPoolExecutor(len(self.runners)) as pool:
            return list(pool.map(torch.inference_mode()(call), *each))


class ThreadRanks(TorchBackend):
    """It takes the parallel sizes here, and so starts no process."""

    def __init__(self, layout):
        super().__init__(on_cpu().options)
        self.layout = Layout.of(LoadConfig(model=None, **layout))

    def load_runner(self, config, architecture, windows, sizes):
        shards = load_layout(config.model, self.layout, architecture, sizes.length)
        self.runner = ThreadRunner(shards, sizes.max_tokens, sizes.max_logit_rows)
        return self.runner


@pytest.mark.parametrize(
    ("family", "changes", "layout"),
    [
        ("llama", {}, sizes(6, 3)),
        ("gemma3_text", ONE_KV_HEAD, sizes(6, 2, 16)),
        ("olmo3", ONE_KV_HEAD, sizes(3, 3, 4)),
        ("qwen3_moe", ONE_KV_HEAD, sizes(2, 2, 2, pipeline_parallel_size=3, expert_parallel=True)),
        ("gpt_oss", {}, sizes(6, 3)),
        ("gemma4_text", ONE_KV_HEAD, sizes(2, 2)),
        ("deepseek_v3", {}, sizes(6, 3, expert_parallel=True)),
    ],
    ids=[
        "two KV heads",
        "windows, and copies as well",
        "a norm over all heads",
        "stages and experts",
        "learned sinks",
        "shared caches",
        "a latent",
    ],
)
async def test_logprobs_match_transformers(checkpoint, family, changes, layout):
    await assert_matches_transformers(ThreadRanks(layout), *checkpoint(family, **changes), lengths=(150, 9, 1))


async def every_kind_of_request(engine):
    """Gives the tokens and logprobs of greedy text, a hit in the prefix cache, forks and beams."""
    long, short = list(range(50, 170)), [5, 6, 7] * 7
    greedy = partial(generate, engine, temperature=0, logprobs=0)
    outputs = await asyncio.gather(*(greedy(prompt, max_tokens=30) for prompt in (long, short, [202])))
    outputs.append(await greedy([*long[:110], 1, 2], max_tokens=3))
    assert outputs[-1].cached_tokens >= 96
    params = SamplingParams(max_tokens=4, seed=1, logprobs=0)
    forks = [Job(long[:70], params, choice, shared_tokens=69) for choice in range(3)]
    outputs += await asyncio.gather(*(complete(engine, fork) for fork in forks))
    with search_beams(engine, [Job(short, SamplingParams(max_tokens=6, logprobs=0))], 3, 1.0) as stream:
        outputs += [output async for news in stream for output in news]
    return [output.tokens for output in outputs], [entry.logprob for output in outputs for entry in output.logprobs]


async def assert_same_as_one_rank(engine, folder, **window):
    tokens, logprobs = await every_kind_of_request(engine)
    async with running_engine(on_cpu(), folder, threads=1, **window) as alone:
        expected_tokens, expected_logprobs = await every_kind_of_request(alone)
    assert tokens == expected_tokens
    np.testing.assert_allclose(logprobs, expected_logprobs, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("layout", "window"),
    [
        (sizes(2, 2), {}),
        (sizes(3, 3, 8), {"attention_window": 32, "sink_tokens": 11}),
        (sizes(2, 2, 16, pipeline_parallel_size=2), {"attention_window": 3}),
    ],
    ids=["plain", "sink tokens", "a window within one run"],
)
async def test_text_matches_one_rank(checkpoint, layout, window):
    (folder, _), backend = checkpoint("llama", **ONE_KV_HEAD), ThreadRanks(layout)
    config = {"speculation": Speculation("ngram"), "max_num_batched_tokens": 37, "kv_cache_tokens": 2048}
    async with running_engine(backend, folder, threads=1, **config, **window) as engine:
        await assert_same_as_one_rank(engine, folder, **window)
    assert backend.runner.copies
    assert backend.runner.drafts


@pytest.mark.parametrize("context", [1, 2, 3, 6])
async def test_each_ranks_cache_shrinks_by_the_size(checkpoint, context):
    (folder, _), backend = checkpoint("llama", **ONE_KV_HEAD), ThreadRanks(sizes(6, context))
    async with running_engine(backend, folder, kv_cache_tokens=960) as engine:
        assert engine.limits.cache_groups[0].blocks * engine.limits.block_size == 960
    for runner in backend.runner.runners:
        caches = [getattr(attention, "partial", attention) for _, attention in runner.model.attentions]
        layers, head_bytes = 2, 12 * 4
        assert (
            sum(cache.keys.nbytes + cache.values.nbytes for cache in caches) == 960 * layers * 2 * head_bytes / context
        )


async def test_on_gloo_with_two_stages(checkpoint, caplog):
    caplog.set_level(logging.INFO)
    folder, oracle = checkpoint("llama", **ONE_KV_HEAD)
    config = {"speculation": Speculation("ngram"), "max_num_batched_tokens": 37, "kv_cache_tokens": 2048}
    async with running_engine(
        on_cpu(), folder, threads=1, **config, **sizes(2, 2, 4, pipeline_parallel_size=2)
    ) as engine:
        assert (engine.limits.block_size, engine.limits.cache_groups[0].blocks) == (32, 64)
        await assert_same_as_one_rank(engine, folder)
        prompt = list(range(100))
        output = await generate(engine, prompt, max_tokens=8, seed=0, logprobs=0, prompt_logprobs=True)
    tokens = prompt + output.tokens
    expected = oracle_logprobs(oracle, tokens)[range(len(tokens) - 1), tokens[1:]]
    reported = [entry.logprob for entry in (*output.prompt_logprobs, *output.logprobs)]
    np.testing.assert_allclose(reported, expected, atol=5e-4, rtol=0)
    assert "contexts over 2 in runs of 4" in caplog.text


@pytest.mark.parametrize(
    ("layout", "flag", "ending"),
    [
        (sizes(1, 2), "--decode-context-parallel-size 2", "sizes that do: 1"),
        (sizes(2, 2), "--decode-context-parallel-size 2", "sizes that do: 1"),
        (sizes(6, 2), "--decode-context-parallel-size 2", "sizes that do: 1, 3"),
        (sizes(6, 6), "--decode-context-parallel-size 6", "sizes that do: 1, 3"),
        (sizes(6, 3, 3), "--cp-kv-cache-interleave-size 3", "sizes that do: 1, 2, 4, 8, 16"),
        (sizes(6, 3, 32), "--cp-kv-cache-interleave-size 32", "sizes that do: 1, 2, 4, 8, 16"),
        (sizes(1, 1, 2), "--cp-kv-cache-interleave-size needs", "--decode-context-parallel-size above 1"),
    ],
)
async def test_sizes_that_do_not_fit(checkpoint, layout, flag, ending):
    said = await refusal(on_cpu(), checkpoint("llama")[0], **layout)
    assert said.startswith(flag)
    assert said.endswith(ending)


async def test_ranks_whose_parts_cannot_be_merged(checkpoint):
    said = await refusal(on_cpu(MixedParts), checkpoint("llama", **ONE_KV_HEAD)[0], **sizes(2, 2))
    assert said.startswith("ranks 0 and 1 share contexts")


@pytest.mark.parametrize("name", ["decode_context_parallel_size", "cp_kv_cache_interleave_size"])
async def test_other_backends_refuse_by_name(checkpoint, name):
    said = await refusal(cpu(), checkpoint("llama")[0], **{name: 2})
    assert said == f"the cpu backend does not support --{name.replace('_', '-')}"


async def test_quantized_weights(tmp_path):
    saved = save_awq(tmp_path, **ONE_KV_HEAD)
    await assert_matches_transformers(ThreadRanks(sizes(2, 2)), saved.folder, saved.oracle(), lengths=(40,))
