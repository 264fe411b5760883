"""Real processes and real collectives, behind the engine."""

import asyncio

import numpy as np
import pytest

from slotserve.backends import PENDING, Speculation
from slotserve.backends.ascend import AscendOptions
from slotserve.backends.torch.parallel.leader import LeadRunner
from slotserve.sampling import SamplingParams
from slotserve.server.engine import Job
from slotserve.server.engine.beams import search_beams
from tests.backends.ascend.standin import install
from tests.support.agreement import assert_matches_transformers
from tests.support.contract import assert_contract
from tests.support.engines import generate, running_engine

from .helpers import EXPERT, PIPELINE, TENSOR, followers, on_cpu
from .planted import INTERLOCKED_STEPS, Interlocked, StandInAscend

layouts = pytest.mark.parametrize(
    ("family", "layout"),
    [("phi3", TENSOR), ("qwen2", PIPELINE), ("qwen3_moe", EXPERT)],
    ids=["tensor", "pipeline", "expert"],
)


@layouts
async def test_logprobs_match_transformers(checkpoint, family, layout):
    await assert_matches_transformers(on_cpu(), *checkpoint(family), threads=1, **layout)
    assert followers() == []


async def greedy_and_beams(folder, **config):
    prompts = [list(range(50, 90)), [5, 6, 7] * 7, [202]]
    window = {"attention_window": 32, "sink_tokens": 4}
    async with running_engine(on_cpu(), folder, threads=1, max_num_batched_tokens=37, **window, **config) as engine:
        outputs = await asyncio.gather(*(generate(engine, each, temperature=0, max_tokens=40) for each in prompts))
        with search_beams(engine, [Job(prompts[1], SamplingParams(max_tokens=6))], 3, 1.0) as stream:
            outputs += [output async for news in stream for output in news]
    return [output.tokens for output in outputs]


@layouts
async def test_text_matches_one_rank_with_a_window_drafts_and_beams(checkpoint, monkeypatch, family, layout):
    folder, _ = checkpoint(family)
    copies, drafts = [], []
    copy_blocks, forward = LeadRunner.copy_blocks, LeadRunner.forward

    def noting_drafts(runner, batch):
        drafts.append(len(batch.draw_at) > len(batch.slots))
        return forward(runner, batch)

    monkeypatch.setattr(LeadRunner, "copy_blocks", lambda runner, made: copies.append(copy_blocks(runner, made)))
    monkeypatch.setattr(LeadRunner, "forward", noting_drafts)
    split = await greedy_and_beams(folder, speculation=Speculation("ngram"), **layout)
    assert split == await greedy_and_beams(folder)
    assert [len(tokens) for tokens in split] == [40] * 3 + [6] * 3
    assert copies
    assert any(drafts)


async def test_two_stages_decode_at_once_and_give_one_rank_s_text(checkpoint, monkeypatch, tmp_path):
    folder, _ = checkpoint("qwen2")
    monkeypatch.setenv("SIGNALS", str(tmp_path))

    async def texts(backend, **layout):
        async with running_engine(backend, folder, threads=1, **layout) as engine:
            prompts = ([5, 6, 7], [202], [9, 8], [50] * 20)
            outputs = await asyncio.gather(*(generate(engine, each, temperature=0, max_tokens=16) for each in prompts))
            with search_beams(engine, [Job([5, 6, 7] * 7, SamplingParams(max_tokens=6))], 3, 1.0) as stream:
                outputs += [output async for news in stream for output in news]
        return [output.tokens for output in outputs]

    assert await texts(on_cpu(Interlocked), **PIPELINE) == await texts(on_cpu())
    assert len(list(tmp_path.glob("overlapped-*"))) == len(INTERLOCKED_STEPS)


async def test_followers_get_pending_ids_from_rank_0_s_device(checkpoint, monkeypatch):
    pending, forward = [], LeadRunner.forward

    def noting(runner, batch):
        pending.append(PENDING in batch.tokens)
        return forward(runner, batch)

    monkeypatch.setattr(LeadRunner, "forward", noting)
    await assert_matches_transformers(on_cpu(), *checkpoint("phi3"), threads=1, async_scheduling=True, **TENSOR)
    assert any(pending)


async def test_the_contract_on_two_stages_of_two_ranks(checkpoint):
    await assert_contract(on_cpu(), checkpoint("qwen3")[0], threads=1, **TENSOR, **PIPELINE)


async def test_a_decoder_embeds_as_transformers_does(checkpoint):
    import torch

    (folder, oracle), prompt = checkpoint("llama"), list(range(95, 110))
    async with running_engine(on_cpu(), folder, task="embed", threads=1, **PIPELINE) as engine:
        with engine.submit([Job(prompt, SamplingParams(max_tokens=1))]) as stream:
            (output,) = [output async for news in stream for output in news]
    state = oracle.model(torch.tensor([prompt])).last_hidden_state[0, -1]
    np.testing.assert_allclose(output.vector, state / state.norm(), atol=1e-4)


@pytest.mark.parametrize(
    "layout", [TENSOR, PIPELINE, {**TENSOR, "decode_context_parallel_size": 2}], ids=["tensor", "pipeline", "context"]
)
async def test_ascend_on_its_stand_in(checkpoint, monkeypatch, layout):
    """Its runner measures memory by running steps, which the ranks must take together."""
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "head_dim": 64}
    sizes["num_key_value_heads"] = 2 // layout.get("decode_context_parallel_size", 1)
    folder, oracle = checkpoint("llama", dtype="float16", **sizes)
    npu = install(monkeypatch, "A2")
    try:
        backend = StandInAscend(AscendOptions())
        await assert_matches_transformers(backend, folder, oracle, tolerance=0.05, threads=1, **layout)
    finally:
        npu.unregister()
    assert npu.calls["npu_fused_infer_attention_score"] > 20
