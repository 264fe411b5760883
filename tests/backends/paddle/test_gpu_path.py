"""The GPU's code, against a stand-in. None of this runs a CUDA kernel."""

import pytest

from slotserve.backends import BackendError, LoadConfig, StartupError
from slotserve.backends.paddle import PaddleBackend, PaddleOptions, flash
from slotserve.backends.paddle.device import open_device
from slotserve.backends.paddle.ops import PaddleOps
from slotserve.backends.runtime.synthetic import trial_batch
from slotserve.sampling import SlotBuffer
from tests.support.agreement import assert_matches_transformers
from tests.support.attention import assert_attention_matches
from tests.support.checkpoints import FAMILIES, save_tiny
from tests.support.contract import assert_contract

from .gpu_stand_in import FLASH_MODULE, MIB, StandInGpu

EVERY_KIND = {"decode", "start", "continuation"}


@pytest.fixture
def gpu(monkeypatch):
    return StandInGpu(monkeypatch)


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


def kinds_served_by_flash(gpu, variant, head_size=64):
    ops = PaddleOps(open_device("gpu", 1), "float16", flash=True)
    arguments = (ops, ops.weight, lambda tensor: tensor.astype("float32").numpy(), variant)
    assert_attention_matches(*arguments, head_size=head_size, tolerance=0.01)
    gpu.flash.calls.clear()  # the verdicts are kept, so a second round holds no call from a check
    assert_attention_matches(*arguments, head_size=head_size, tolerance=0.01)
    return set(gpu.flash.calls)


async def limits_of(folder, options=None, **config):
    backend = PaddleBackend(PaddleOptions(**options or {}))
    try:
        return await backend.load(LoadConfig(model=folder, **{"threads": 1, "max_num_batched_tokens": 64, **config}))
    finally:
        await backend.close()


@pytest.mark.parametrize("working_elements", [flash.WORKING_ELEMENTS, 1000])
def test_a_mask_aligned_to_the_last_key_serves_everything(gpu, caplog, monkeypatch, working_elements):
    monkeypatch.setattr(flash, "WORKING_ELEMENTS", working_elements)
    gpu.flash.alignment = "bottom-right"
    assert kinds_served_by_flash(gpu, "plain") == EVERY_KIND
    assert warnings_in(caplog) == []


def test_a_mask_aligned_to_the_first_key_loses_only_continuations(gpu, caplog):
    assert kinds_served_by_flash(gpu, "plain") == {"decode", "start"}
    (warning,) = warnings_in(caplog)
    assert "flash_attn_unpadded, for a prompt after cached context, failed its check" in warning


def test_an_operator_that_raises_falls_back(caplog, monkeypatch):
    real = FLASH_MODULE.flash_attn_unpadded  # the CPU build has no kernel for it
    gpu = StandInGpu(monkeypatch)
    monkeypatch.setattr(FLASH_MODULE, "flash_attn_unpadded", real)
    assert kinds_served_by_flash(gpu, "plain") == set()
    assert ["is not registered" in warning for warning in warnings_in(caplog)] == [True] * 3


@pytest.mark.parametrize(
    ("variant", "head_size", "kinds"),
    [("window", 64, set()), ("sinks", 64, set()), ("plain", 12, set()), ("encoder", 64, {"start"})],
)
def test_other_shapes_take_flash_only_where_it_applies(gpu, caplog, variant, head_size, kinds):
    assert kinds_served_by_flash(gpu, variant, head_size) == kinds
    assert warnings_in(caplog) == []


@pytest.mark.parametrize(("alignment", "dtype"), [("top-left", "bfloat16"), ("bottom-right", "float16")])
async def test_contract(gpu, tiny_llama, alignment, dtype):
    gpu.flash.alignment = alignment
    await assert_contract(PaddleBackend(), tiny_llama, dtype=dtype, threads=1, max_num_seqs=4)
    assert gpu.flash.calls.count("decode") > 100


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_moe"])
async def test_windows_and_experts_beside_flash(gpu, tmp_path, family):
    # Every expert is taken, because rounding may flip a close choice between two.
    config = {**FAMILIES[family], "head_dim": 16, "num_experts_per_tok": 6}
    oracle = save_tiny(tmp_path, family, dtype="float16", **config)
    await assert_matches_transformers(
        PaddleBackend(), tmp_path, oracle, tolerance=0.05, dtype="float16", threads=1, max_num_seqs=2
    )
    assert gpu.flash.calls.count("decode") > 20


@pytest.mark.parametrize(
    ("capability", "asked", "options", "precision", "uses_flash"),
    [
        ((9, 0), "auto", {}, "bfloat16", True),
        ((8, 0), "float16", {"device": "gpu:1"}, "float16", True),
        ((9, 0), "auto", {"flash_attention": False}, "bfloat16", False),
        ((9, 0), "float32", {}, "float32", False),
        ((7, 5), "auto", {}, "float16", False),
    ],
)
async def test_dtype_and_operator_follow_the_gpu(gpu, tiny_llama, capability, asked, options, precision, uses_flash):
    gpu.capability = capability
    limits = await limits_of(tiny_llama, options, dtype=asked, max_num_seqs=2)
    assert (limits.precision, bool(gpu.flash.calls)) == (precision, uses_flash)
    assert (gpu.place, gpu.tf32) == (options.get("device", "gpu:0"), False)


@pytest.mark.parametrize(("capability", "precision"), [((7, 5), "float32"), ((8, 0), "bfloat16")])
async def test_gemma_avoids_float16_even_if_it_is_stored_so(gpu, tmp_path, capability, precision):
    gpu.capability = capability
    save_tiny(tmp_path, "gemma3_text", dtype="float16", head_dim=16)
    assert (await limits_of(tmp_path, max_num_seqs=2)).precision == precision


async def test_refusals(gpu, tiny_llama):
    with pytest.raises(StartupError, match="no device 'gpu:2': Paddle sees 2"):
        await limits_of(tiny_llama, {"device": "gpu:2"})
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
    block = 2 * 2 * 16 * 2 * 16 * 4  # layers, keys and values, tokens, KV heads, head size
    measuring_cache = 5 * block  # which is given back
    assert limits.cache_groups[0].blocks == int((gpu.free + measuring_cache - scores) * share) // block


async def test_only_a_fault_of_the_device_stops_the_server(gpu, tiny_llama):
    backend, slots, batch = PaddleBackend(), SlotBuffer.allocate(2, 512), trial_batch([(0, 3)], 16)
    await backend.load(LoadConfig(model=tiny_llama, threads=1, max_num_seqs=2, max_num_batched_tokens=16))
    gpu.fail_next_product(MemoryError("(ResourceExhausted) Out of memory"))
    with pytest.raises(MemoryError):
        await backend.step(batch, slots)
    await backend.step(batch, slots)
    gpu.fail_next_product(OSError("(External) CUDA error(700), an illegal memory access"), for_good=True)
    with pytest.raises(BackendError, match=r"gpu:0 has failed: .*CUDA error\(700\)"):
        await backend.step(batch, slots)
    await backend.close()
