"""Both chip paths, against transformers, the NumPy ops and the contract."""

import asyncio
from collections import Counter

import numpy as np
import pytest
import torch

from slotserve.backends import LoadConfig, Speculation
from slotserve.backends.ascend import AscendBackend, AscendOptions
from slotserve.backends.ascend.attention_310p import NzAttention
from slotserve.backends.ascend.ops import AscendOps
from slotserve.backends.ascend.vendor import open_npu
from slotserve.backends.batch import PENDING
from slotserve.backends.model import AttentionShape
from slotserve.backends.model.families import read_architecture
from slotserve.backends.runtime.synthetic import synthetic_batch
from slotserve.server.contract import verify_backend
from tests.support.adapters import save_adapter
from tests.support.agreement import assert_matches_transformers
from tests.support.attention import VARIANTS, assert_attention_matches
from tests.support.checkpoints import FAMILIES, save_tiny, settings_for
from tests.support.contract import assert_contract
from tests.support.engines import generate, running_engine

from .conftest import FUSABLE, save_encoder
from .kernels import marked
from .standin import FUSED_ATTENTION

ROW_OPERATORS = {"npu_rms_norm", "npu_add_rms_norm", "npu_apply_rotary_pos_emb", "npu_swiglu"}
NNAL = {
    "_npu_reshape_and_cache",
    "_npu_flash_attention_v3",
    "_npu_paged_attention",
    "_npu_paged_attention_splitfuse_v2",
}
OPERATORS = dict.fromkeys(
    ["A2", "A3"], ROW_OPERATORS | {FUSED_ATTENTION, f"{FUSED_ATTENTION}.out", "npu_scatter_pa_kv_cache"}
)
OPERATORS["310P"] = ROW_OPERATORS | NNAL

# The options, beside a window on the 310P, for which a family's attention is not fused.
LACKING = {
    ("gemma2", "A2"): ["a soft cap"],
    ("gemma2", "310P"): ["a soft cap"],
    ("gemma4_text", "310P"): ["a cache that layers share"],
    ("gpt_oss", "310P"): ["learned sinks"],
}

both_chips = pytest.mark.parametrize("chip", ["A2", "310P"])


class Watched(AscendBackend):
    """Leaves the checks at load out of the stand-in's count, so that it shows what serves requests."""

    def __init__(self, npu, **options):
        super().__init__(AscendOptions(**options))
        self.standin, self.steps = npu, 0
        self.steps_ahead = 0  # those with ids that only the device knows

    async def load(self, config):
        limits = await super().load(config)
        self.standin.calls.clear()
        self.standin.npu.replays = 0
        return limits

    @property
    def replays(self):
        return self.standin.npu.replays

    async def step(self, batch, slots):
        self.steps += 1
        self.steps_ahead += PENDING in batch.tokens
        return await super().step(batch, slots)


@pytest.mark.parametrize(("chip", "dtype"), [("A2", "float16"), ("A3", "bfloat16"), ("310P", "float16")])
async def test_contract(npu, chip, dtype, fusable, fallbacks):
    await assert_contract(Watched(npu), fusable[0], dtype=dtype)
    reading_kv = {"empty_with_format"} if chip == "310P" else set()
    assert set(npu.calls) == OPERATORS[chip] | reading_kv
    assert fallbacks() == []


@both_chips
async def test_real_model(npu, chip, real_model, fallbacks):
    npu.npu.free = 2**30
    config = LoadConfig(model=real_model, dtype="float16", max_model_len=128, max_num_seqs=5, max_num_batched_tokens=16)
    report = await verify_backend(Watched(npu), config, only=["agreement", "mixed batch"])
    assert [check.outcome for check in report.checks] == ["pass", "pass"], report.checks
    assert set(npu.calls) == OPERATORS[chip]
    assert fallbacks() == []


@both_chips
@pytest.mark.parametrize("family", FAMILIES)
async def test_family(npu, chip, family, tmp_path, fallbacks):
    settings = settings_for(family, "npu")
    oracle = save_tiny(tmp_path, family, dtype="float16", **settings)
    await assert_matches_transformers(Watched(npu), tmp_path, oracle, tolerance=0.1, dtype="float16")
    if "kv_lora_rank" in settings:
        assert all("no fused attention for latent attention" in text for text in fallbacks())
        return
    windows = ["a sliding window"] * (chip == "310P" and "sliding_window" in settings)
    lacking = LACKING.get((family, chip), [])
    assert fallbacks() == [
        f"this NPU has no fused attention for {option}, so the portable operator runs instead"
        for option in windows + lacking
    ]
    has_full_layers = any(window.size is None for window in read_architecture(tmp_path).windows)
    fused = ["_npu_paged_attention"] if chip == "310P" else [FUSED_ATTENTION, f"{FUSED_ATTENTION}_v2"]
    assert any(npu.calls[name] for name in fused) == (not lacking and (has_full_layers or not windows))


@both_chips
async def test_sizes_that_fit_no_operator_are_not_tried(npu, tmp_path, fallbacks):
    oracle = save_tiny(tmp_path, "qwen3", dtype="float16")
    await assert_matches_transformers(Watched(npu), tmp_path, oracle, tolerance=0.1)
    assert fallbacks() == [
        "this NPU has no fused attention for a head size of 12, so the portable operator runs instead"
    ]


def assert_variant_matches(model, variant, *, head_size=64, **options):
    ops = AscendOps(open_npu(0), "float16", read_architecture(model).vocab_size, AscendOptions(**options))
    assert_attention_matches(
        ops, ops.weight, lambda tensor: tensor.float().numpy(), variant, head_size=head_size, tolerance=0.02
    )


@both_chips
@pytest.mark.parametrize("variant", VARIANTS)
def test_attention_and_block_copies(npu, chip, variant, fusable, fallbacks):
    assert_variant_matches(fusable[0], variant)
    fused = variant == "plain" or (chip == "A2" and variant in ("window", "encoder", "shared", "learned sinks"))
    assert bool(set(npu.calls) - {"npu_scatter_nd_update_"}) == fused
    assert bool(npu.calls["npu_scatter_nd_update_"]) == (chip == "310P" and not fused)
    assert len(fallbacks()) == (not fused)


@pytest.mark.parametrize("chip", ["310P"])
@pytest.mark.parametrize(("head_size", "block_size", "kernel_block"), [(256, 128, 64), (64, 384, 128)])
def test_scheduler_blocks_split_into_kernel_blocks(npu, head_size, block_size, kernel_block, fusable, fallbacks):
    store, sizes = npu.kernels["_npu_reshape_and_cache"], set()
    npu.kernels["_npu_reshape_and_cache"] = lambda *args: sizes.add(args[2].shape[2]) or store(*args)
    assert_variant_matches(fusable[0], "plain", head_size=head_size, block_size=block_size)
    assert sizes == {kernel_block}
    assert fallbacks() == []


async def test_one_attention_call_a_layer_in_mixed_batches(npu, fusable):
    await assert_matches_transformers(backend := Watched(npu), *fusable, tolerance=0.1)
    assert npu.calls[FUSED_ATTENTION] == 2 * backend.steps


async def test_shared_prefixes_that_list_more_blocks_than_the_cache_has(npu, fusable):
    prefix = [token % 200 for token in range(260)]

    async def replies(cache_tokens):
        async with running_engine(backend := Watched(npu), fusable[0], kv_cache_tokens=cache_tokens) as engine:
            await generate(engine, prefix, max_tokens=1)
            outputs = await asyncio.gather(*(generate(engine, [*prefix, last], temperature=0) for last in range(4)))
        return [output.tokens for output in outputs], npu.calls[FUSED_ATTENTION] / (2 * backend.steps)

    (roomy, calls_when_roomy), (tight, calls_when_tight) = await replies(16 * 128), await replies(7 * 128)
    assert tight == roomy
    assert calls_when_tight > calls_when_roomy == 1


@both_chips
@pytest.mark.parametrize("tied", [False, True])
async def test_weights_are_nz_on_310p_alone(npu, chip, tied, tmp_path, monkeypatch):
    save_tiny(tmp_path, "llama", tie_word_embeddings=tied, **FUSABLE)
    linear, formats = torch.nn.functional.linear, Counter()

    def watched(tensor, weight, bias=None):
        formats[marked(weight, "nz")] += 1
        return linear(tensor, weight, bias)

    async with running_engine(AscendBackend(), tmp_path, max_num_batched_tokens=16, dtype="float16") as engine:
        monkeypatch.setattr(torch.nn.functional, "linear", watched)
        await generate(engine, [1, 2, 3], max_tokens=1)
    assert formats == {chip == "310P": 2 * 4 + 1}


@both_chips
async def test_fused_operators_can_be_switched_off(npu, fusable, fallbacks):
    await assert_matches_transformers(AscendBackend(AscendOptions(fused=False)), *fusable, tolerance=0.1)
    assert not npu.calls
    assert fallbacks() == []


@both_chips
async def test_the_shared_features_run_on_the_fused_operators(npu, fusable, tmp_path):
    folder, _ = fusable
    save_adapter(tmp_path, folder, 0)
    config = LoadConfig(model=folder, adapters={"a": tmp_path}, speculation=Speculation("draft", folder))
    report = await verify_backend(AscendBackend(), config, only=["adapters", "speculation"])
    pooled = await verify_backend(AscendBackend(), LoadConfig(model=folder, task="embed"))
    assert [check.outcome for check in report.checks + pooled.checks] == ["pass"] * 3


def ascend_ops(**options):
    return AscendOps(open_npu(0), "float16", 200, AscendOptions(**options))


@both_chips
@pytest.mark.parametrize("fused", [True, False])
def test_exact_gelu_is_not_the_tanh_form(npu, fused):
    values = torch.linspace(-3.5, -2, 64).half()[None]  # where the two forms differ most, for their size
    exact = torch.ops.aten.gelu(values.float())
    torch.testing.assert_close(ascend_ops(fused=fused).activate(values, "gelu").float(), exact, rtol=2e-3, atol=0)
    assert bool(npu.calls["npu_gelu"]) == fused


async def test_an_encoder_runs_on_fused_attention(npu, tmp_path, fallbacks):
    oracle, prompts = save_encoder(tmp_path), [list(range(5, 45)), [7, 8, 9]]
    async with running_engine(Watched(npu), tmp_path, max_num_batched_tokens=64) as engine:
        outputs = await asyncio.gather(*(generate(engine, prompt) for prompt in prompts))
    for prompt, output in zip(prompts, outputs, strict=True):
        with torch.no_grad():
            state = oracle(torch.tensor([prompt])).last_hidden_state[0].mean(0)
        torch.testing.assert_close(torch.tensor(output.vector), state / state.norm(), atol=3e-3, rtol=0)
    assert npu.calls["npu_fusion_attention"]
    assert fallbacks() == []


def test_more_encoder_sequences_than_one_call_takes(npu):
    ops = ascend_ops()
    shape = AttentionShape(heads=1, kv_heads=1, head_size=16, scale=1, window=None, group=0, causal=False)
    rows = ops.check.random(1030, 16)
    step = ops.prepare(synthetic_batch([(0, 1)] * 1030, np.zeros((1030, 1)), 1))
    assert torch.equal(ops.attention(shape)(rows, rows, rows, step), rows)  # each token sees only itself


@pytest.mark.parametrize("chip", ["310P"])
@pytest.mark.parametrize(("heads", "head_size"), [(272, 16), (72, 256)])
def test_more_heads_than_a_310p_takes(npu, heads, head_size):
    shape = AttentionShape(heads=heads, kv_heads=8, head_size=head_size, scale=1, window=None, group=0)
    assert NzAttention.lacks(shape) == f"{heads} heads of size {head_size}"
