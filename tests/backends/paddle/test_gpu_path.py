"""The GPU's code, against a stand-in. None of this runs a CUDA kernel."""

import asyncio

import pytest
from paddle import _C_ops

from slotserve.backends import BackendError, LoadConfig, StartupError
from slotserve.backends.paddle import PaddleBackend
from slotserve.backends.runtime.synthetic import trial_batch
from slotserve.sampling import SlotBuffer
from tests.support.agreement import assert_matches_transformers
from tests.support.checkpoints import FAMILIES, save_tiny
from tests.support.contract import assert_contract

from .gpu_stand_in import MIB
from .support import limits_of, warnings_in

LAYERS = {"norm", "add_norm", "rotary"}


@pytest.mark.parametrize(("capability", "dtype", "warnings"), [((9, 0), "bfloat16", 0), ((8, 0), "float16", 1)])
async def test_contract(gpu, caplog, tiny_llama, capability, dtype, warnings):
    gpu.capability = capability
    await assert_contract(PaddleBackend(), tiny_llama, dtype=dtype, threads=1, max_num_seqs=4)
    assert gpu.graphs.replays > 100
    assert sum("failed" in warning and "check" in warning for warning in warnings_in(caplog)) == warnings


@pytest.mark.parametrize(
    ("family", "capability", "operators"),
    [
        ("gemma3_text", (9, 0), {"paged", "flash 3"}),
        ("gemma3_text", (8, 0), {"paged", "flash 2"}),
        ("qwen3_moe", (9, 0), {"paged"}),
    ],
)
async def test_windows_and_experts(gpu, tmp_path, family, capability, operators):
    gpu.capability = capability
    # Every expert is taken, because rounding may flip a close choice between two.
    config = {**FAMILIES[family], "head_dim": 32, "num_experts_per_tok": 6}
    oracle = save_tiny(tmp_path, family, dtype="float16", **config)
    await assert_matches_transformers(
        PaddleBackend(), tmp_path, oracle, tolerance=0.05, dtype="float16", threads=1, max_num_seqs=2
    )
    assert all(gpu.kernels.calls[operator, "decode"] > 20 for operator in operators)


@pytest.mark.parametrize(
    ("capability", "asked", "options", "precision", "used"),
    [
        ((9, 0), "auto", {}, "bfloat16", {"paged", "flash 3", "graphs", *LAYERS}),
        ((8, 0), "float16", {"device": "gpu:1"}, "float16", {"paged", "flash 2", "graphs", *LAYERS}),
        ((9, 0), "auto", {"flash_attention": False}, "bfloat16", LAYERS),
        ((9, 0), "auto", {"fused_layers": False, "cuda_graphs": False}, "bfloat16", {"paged", "flash 3"}),
        ((9, 0), "float32", {}, "float32", LAYERS),
        ((7, 5), "auto", {}, "float16", LAYERS),
    ],
)
async def test_dtype_and_operators_follow_the_gpu(gpu, tiny_llama, capability, asked, options, precision, used):
    gpu.capability = capability
    limits = await limits_of(tiny_llama, options, dtype=asked, max_num_batched_tokens=4)
    operators = {call[0] if isinstance(call, tuple) else call for call in gpu.kernels.calls}
    assert (limits.precision, operators | ({"graphs"} if gpu.graphs.replays else set())) == (precision, used)
    assert gpu.tf32 is False
    assert gpu.contexts == {options.get("device", "gpu:0")}  # no other GPU is touched


@pytest.mark.parametrize(("capability", "precision"), [((7, 5), "float32"), ((8, 0), "bfloat16")])
async def test_gemma_avoids_float16_even_if_it_is_stored_so(gpu, tmp_path, capability, precision):
    gpu.capability = capability
    save_tiny(tmp_path, "gemma3_text", dtype="float16", head_dim=16)
    assert (await limits_of(tmp_path, max_num_seqs=2)).precision == precision


async def test_refusals(gpu, tiny_llama):
    with pytest.raises(StartupError, match="no device 'gpu:2': Paddle sees 2"):
        await limits_of(tiny_llama, {"device": "gpu:2"})
    with pytest.raises(StartupError, match="cuda_graphs needs flash_attention"):
        await limits_of(tiny_llama, {"cuda_graphs": True, "flash_attention": False})
    gpu.fail_next_product(MemoryError("C++ Traceback\n...\nError Message Summary:\n---\nOut of memory\non GPU 0"))
    with pytest.raises(StartupError, match=r"^device gpu:0 ran out of memory while loading; use a smaller model"):
        await limits_of(tiny_llama)
    gpu.fail_next_product(OSError("C++ Traceback\n...\nError Message Summary:\n---\nCUBLAS error(1)\non GPU 0"))
    with pytest.raises(StartupError, match=r"failed while loading: CUBLAS error\(1\) on GPU 0$"):
        await limits_of(tiny_llama)
    gpu.capability = (7, 0)
    with pytest.raises(StartupError, match="use --dtype float16"):
        await limits_of(tiny_llama, dtype="bfloat16")


@pytest.mark.parametrize(("options", "share"), [({}, 0.9), ({"cache_share": 0.25}, 0.25)])
async def test_the_cache_takes_its_share_of_what_the_largest_step_leaves(gpu, tiny_llama, options, share):
    gpu.free = 2 * MIB
    limits = await limits_of(tiny_llama, options, dtype="float32", max_num_seqs=16)
    scores = 6 * 64 * 512 * 4  # heads, a whole step of queries, the longest context
    block = 2 * 2 * 32 * 2 * 32 * 4  # layers, keys and values, tokens, KV heads, head size
    measuring_cache = 3 * block  # which is given back
    assert limits.cache_groups[0].blocks == int((gpu.free + measuring_cache - scores) * share) // block


@pytest.mark.parametrize("chunk", [(0, 3), (3, 1)], ids=["eager", "replayed"])
async def test_only_a_fault_of_the_device_stops_the_server(gpu, tiny_llama, chunk):
    backend, slots, batch = PaddleBackend(), SlotBuffer.allocate(2, 512), trial_batch([chunk], 32)
    await backend.load(LoadConfig(model=tiny_llama, threads=1, max_num_seqs=2, max_num_batched_tokens=4))
    gpu.fail_next_product(MemoryError("(ResourceExhausted) Out of memory"))
    with pytest.raises(MemoryError):
        await backend.step(batch, slots)
    await backend.step(batch, slots)
    gpu.is_dead = True
    with pytest.raises(BackendError, match=r"gpu:0 has failed: .*CUDA error\(700\)"):
        await backend.step(batch, slots)
    backend.check_seconds = 0.01
    with pytest.raises(BackendError, match="gpu:0 has failed"):  # while idle too
        await asyncio.wait_for(backend.failure(), 5)
    await backend.close()


@pytest.mark.parametrize("where", ["operator", "graph"])
async def test_a_check_that_kills_the_gpu_stops_the_load(gpu, monkeypatch, tiny_llama, where):
    if where == "operator":
        monkeypatch.setattr(_C_ops, "block_multihead_attention_", lambda *arguments: gpu.die())
    else:  # the last thing that a load does
        pools = iter([lambda: 1, gpu.die])
        monkeypatch.setattr(gpu.graphs, "gen_new_memory_pool_id", lambda: next(pools)())
    with pytest.raises(StartupError, match=r"gpu:0 failed while loading: .*CUDA error\(700\)"):
        await limits_of(tiny_llama, max_num_batched_tokens=4)
