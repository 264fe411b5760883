"""Operators that are wrong at load, and errors that the device survives."""

import pytest
import torch

from slotserve.backends import StartupError
from slotserve.backends.ascend import AscendBackend, AscendOptions
from slotserve.backends.ascend.attention_310p import NzAttention
from slotserve.backends.model import AttentionShape
from slotserve.backends.runtime.context_share import WHOLE
from slotserve.backends.torch.arrays import TorchArrays
from slotserve.backends.torch.attention import PortableAttention
from slotserve.backends.torch.partial_attention import PortablePartial
from slotserve.server.engine import JobError
from tests.support.agreement import assert_matches_transformers
from tests.support.checkpoints import save_tiny
from tests.support.contract import assert_contract
from tests.support.engines import generate, running_engine

from .conftest import FUSABLE
from .kernels import mark
from .runtime import LaunchError
from .test_chips import FUSED_ATTENTION, Watched, ascend_ops


def raising(error):
    def kernel(*args, **kwargs):
        raise error

    return kernel


def without_nnal(kernel):
    return raising(OSError("Please check that the nnal package is installed."))


def doing_nothing(kernel):
    return lambda *args, **kwargs: None


def first_argument_flipped(kernel):
    return lambda first, *args, **kwargs: kernel(first.flip(-1), *args, **kwargs)


@pytest.mark.parametrize(
    ("chip", "operator", "spoil"),
    [
        ("A2", FUSED_ATTENTION, first_argument_flipped),
        ("A2", "npu_scatter_pa_kv_cache", first_argument_flipped),
        ("A2", "npu_rms_norm", first_argument_flipped),
        ("A2", "npu_add_rms_norm", first_argument_flipped),
        ("A2", "npu_swiglu", lambda kernel: raising(LaunchError("no workspace"))),
        ("310P", "_npu_paged_attention", lambda kernel: raising(RuntimeError("tiling failed"))),
        ("A2", "npu_swiglu", lambda kernel: raising(RuntimeError("call aclnnSwiGlu failed"))),
        ("A2", "npu_apply_rotary_pos_emb", first_argument_flipped),
        ("310P", "npu_format_cast", first_argument_flipped),
        ("310P", "_npu_reshape_and_cache", without_nnal),
        ("310P", "_npu_reshape_and_cache", doing_nothing),
        ("310P", "_npu_flash_attention_v3", first_argument_flipped),
        ("310P", "_npu_paged_attention", first_argument_flipped),
        ("310P", "_npu_paged_attention_splitfuse_v2", first_argument_flipped),
    ],
)
async def test_a_bad_operator_falls_back(npu, operator, spoil, fusable, fallbacks):
    npu.kernels[operator] = spoil(npu.kernels[operator])
    await assert_matches_transformers(Watched(npu), *fusable, tolerance=0.1, lengths=(50, 9))
    assert any(operator in warning and "failed its check" in warning for warning in fallbacks())
    assert not npu.calls[operator]
    assert npu.calls, "the other operators stay fused"


@pytest.mark.parametrize(
    "misread",
    [
        lambda query, options: {**options, "pre_tokens": options["pre_tokens"] - 1},
        lambda query, options: {**options, "sparse_mode": 3 if len(query) == len(options["block_table"]) else 4},
    ],
    ids=["counts the query too", "ignored when all decode"],
)
async def test_a_band_that_means_something_else_falls_back(npu, misread, tmp_path, fallbacks):
    kernel = npu.kernels[FUSED_ATTENTION]
    npu.kernels[FUSED_ATTENTION] = lambda *args, **options: kernel(*args, **misread(args[0], options))
    oracle = save_tiny(tmp_path, "mistral", dtype="float16", sliding_window=40, **FUSABLE)
    await assert_matches_transformers(AscendBackend(), tmp_path, oracle, tolerance=0.1)
    (warning,) = fallbacks()
    assert FUSED_ATTENTION in warning
    assert "is off by" in warning


@pytest.mark.parametrize(
    ("chip", "operator", "argument", "spoil", "rule"),
    [
        ("A2", "npu_scatter_pa_kv_cache", "cache_mode", lambda mode: "PA_NZ", "cache_mode Norm"),
        ("A2", "npu_scatter_pa_kv_cache", 4, torch.Tensor.zero_, "a different slot"),
        ("A2", FUSED_ATTENTION, "actual_seq_lengths", lambda ends: [0, *ends], "cumulative"),
        ("A2", FUSED_ATTENTION, "atten_mask", lambda mask: 1 - mask, "a mask of the future"),
        ("A2", FUSED_ATTENTION, "block_table", torch.Tensor.long, "int32"),
        ("310P", "_npu_reshape_and_cache", "key_cache", torch.clone, "NZ format"),
        ("310P", "_npu_paged_attention", "context_lens", torch.clone, "on the device"),
    ],
)
async def test_the_stand_in_refuses_a_wrong_call(npu, operator, argument, spoil, rule, fusable, fallbacks):
    real = getattr(npu, operator)

    def miscalled(*args, **options):
        if isinstance(argument, int):
            return real(*args[:argument], spoil(args[argument]), *args[argument + 1 :], **options)
        return real(*args, **{**options, argument: spoil(options[argument])})

    setattr(npu, operator, miscalled)
    async with running_engine(AscendBackend(), fusable[0], max_num_batched_tokens=16):
        (warning,) = fallbacks()
    assert rule in warning


@pytest.mark.parametrize("chip", ["310P"])
async def test_an_nz_cache_that_cannot_be_copied_falls_back(npu, fusable, fallbacks, monkeypatch):
    monkeypatch.setattr(NzAttention, "copy_blocks", lambda *args: None)
    await assert_matches_transformers(Watched(npu), *fusable, tolerance=0.1, lengths=(50, 9))
    (warning,) = fallbacks()
    assert "_npu_paged_attention" in warning
    assert not npu.calls["_npu_reshape_and_cache"]


async def test_a_chip_whose_sampler_is_wrong_samples_on_the_host(npu, fusable, fallbacks, monkeypatch):
    monkeypatch.setattr(TorchArrays, "log1p", raising(RuntimeError("no such operator")))
    await assert_contract(AscendBackend(), fusable[0])
    assert "the host samples instead: it raised RuntimeError: no such operator" in fallbacks()[-1]


async def test_the_host_can_be_asked_to_sample(npu, fusable, fallbacks):
    async def reply(sampler):
        kinds = set()
        config = {"max_num_batched_tokens": 16, "logits_processors": [lambda logits, draws: kinds.add(type(logits))]}
        async with running_engine(AscendBackend(AscendOptions(sampler=sampler)), fusable[0], **config) as engine:
            return (await generate(engine, [1, 2, 3], seed=5, top_p=0.9)).tokens, {kind.__name__ for kind in kinds}

    tokens, kinds = await reply("auto")
    assert kinds == {"Tensor"}
    assert await reply("host") == (tokens, {"ndarray"})
    assert fallbacks() == []


@pytest.mark.parametrize(
    ("chip", "operator", "lengths"),
    [("A2", FUSED_ATTENTION, "actual_seq_lengths_kv"), ("310P", "_npu_paged_attention", 7)],
)
async def test_attention_that_is_wrong_only_past_the_mask_falls_back(npu, operator, lengths, fusable, fallbacks):
    kernel = npu.kernels[operator]

    def short_sighted(*args, **options):
        if isinstance(lengths, int):
            return kernel(*args[:lengths], mark(args[lengths].clamp(max=2048), "uploaded"), *args[lengths + 1 :])
        decodes = len(args[0]) == len(options[lengths])
        return kernel(*args, **{**options, lengths: [min(n, 2048) if decodes else n for n in options[lengths]]})

    npu.kernels[operator] = short_sighted
    async with running_engine(AscendBackend(), fusable[0], max_num_batched_tokens=16):
        (warning,) = fallbacks()
    assert operator in warning
    assert "is off by" in warning


async def test_wrong_portable_attention_rejects_no_fused_one_and_never_serves(npu, fusable, fallbacks, monkeypatch):
    monkeypatch.setattr(PortableAttention, "attend", lambda self, queries, step: queries)
    await assert_matches_transformers(AscendBackend(), *fusable, tolerance=0.1, lengths=(9,))
    assert fallbacks() == []
    with pytest.raises(StartupError, match=r"portable attention failed its check .* is off by"):
        async with running_engine(AscendBackend(AscendOptions(fused=False)), fusable[0]):
            pass


def test_wrong_context_parallel_attention_never_serves(npu, monkeypatch):
    def create():
        ops = ascend_ops(sampler="host")
        ops.share_context(WHOLE._replace(ranks=2))
        return ops.partial_attention(
            AttentionShape(heads=2, kv_heads=1, head_size=16, scale=0.25, window=None, group=0)
        )

    assert isinstance(create(), PortablePartial)
    monkeypatch.setattr(torch.Tensor, "logsumexp", torch.Tensor.amax)
    with pytest.raises(StartupError, match=r"context-parallel attention failed its check .* is off by"):
        create()


async def test_running_out_of_memory_fails_only_that_step(npu, fusable):
    async with running_engine(AscendBackend(), fusable[0], max_num_batched_tokens=16) as engine:
        kernel = npu.kernels["npu_swiglu"]

        def once(*args, **kwargs):  # the step behind it replays a graph, which allocates nothing
            npu.kernels["npu_swiglu"] = kernel
            raise RuntimeError("NPU out of memory.")

        npu.kernels["npu_swiglu"] = once
        with pytest.raises(JobError):
            await generate(engine, [1, 2, 3])
        assert len((await generate(engine, [1, 2, 3])).tokens) == 16


@pytest.mark.parametrize(
    ("message", "reported"),
    [
        ("NPU out of memory. Tried to allocate 2 GiB", "out of memory while loading; .* --max-num-batched-tokens"),
        ("a\nb", "loading: a b$"),
    ],
)
async def test_a_failure_while_loading_is_one_line(npu, fusable, message, reported):
    npu.npu.reset_peak_memory_stats = raising(RuntimeError(message))
    with pytest.raises(StartupError, match=reported):
        async with running_engine(AscendBackend(), fusable[0]):
            pass
