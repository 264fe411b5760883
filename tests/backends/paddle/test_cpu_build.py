"""The backend on Paddle's real CPU build, with nothing replaced."""

import ctypes
from pathlib import Path

import paddle
import pytest

from slotserve.backends import LoadConfig, StartupError
from slotserve.backends.paddle import PaddleBackend, PaddleOptions, attention
from slotserve.backends.paddle.device import Cpu
from slotserve.backends.paddle.ops import PaddleOps
from slotserve.backends.registry import parse_options
from tests.support.agreement import assert_matches_transformers
from tests.support.attention import VARIANTS, assert_attention_matches
from tests.support.checkpoints import FAMILIES, save_tiny
from tests.support.contract import assert_contract, assert_real_weights_agree
from tests.support.engines import generate, running_engine


async def test_the_real_model(real_model):
    await assert_real_weights_agree(PaddleBackend(), real_model, threads=1, max_num_seqs=4)


async def test_contract_with_a_tiny_model(tiny_llama):
    await assert_contract(PaddleBackend(), tiny_llama, threads=1)


@pytest.mark.parametrize("family", FAMILIES)
async def test_family_matches_transformers(tmp_path, family):
    oracle = save_tiny(tmp_path, family, **FAMILIES[family])
    await assert_matches_transformers(PaddleBackend(), tmp_path, oracle, threads=1)


@pytest.mark.parametrize("stored", ["bfloat16", "float16"])
async def test_half_precision_weights_are_widened_exactly(tmp_path, stored):
    oracle = save_tiny(tmp_path, "qwen3_moe", dtype=stored, **{**FAMILIES["qwen3_moe"], "norm_topk_prob": False})
    await assert_matches_transformers(PaddleBackend(), tmp_path, oracle, lengths=(20,), threads=1)


@pytest.mark.parametrize("tiled", [False, True])
@pytest.mark.parametrize("variant", VARIANTS)
def test_attention(monkeypatch, variant, tiled):
    if tiled:
        monkeypatch.setattr(attention, "WORKING_ELEMENTS", 30_000)
    ops = PaddleOps(Cpu(), "float32")
    assert_attention_matches(ops, ops.weight, paddle.Tensor.numpy, variant)


async def test_the_cache_takes_memory_only_where_it_is_written(tmp_path):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

    save_tiny(tmp_path, "llama")
    before = resident()
    async with running_engine(PaddleBackend(), tmp_path, kv_cache_tokens=2**21, max_num_seqs=1) as engine:  # 768 MiB
        await generate(engine, [1, 2, 3], max_tokens=3)
        assert resident() - before < 2**28


@pytest.mark.parametrize("threads", [1, 3])
async def test_threads_reach_the_math_library(tiny_llama, threads):
    openmp, seen = ctypes.CDLL(str(Path(paddle.__file__).parent / "libs/libiomp5.so")), set()
    processors = [lambda logits, draws: seen.add(openmp.omp_get_max_threads())]  # runs on the device thread
    async with running_engine(PaddleBackend(), tiny_llama, threads=threads, logits_processors=processors) as engine:
        await generate(engine, [1], max_tokens=1)
    assert seen == {threads}


@pytest.mark.parametrize(
    ("options", "config", "message"),
    [
        ({}, {"dtype": "bfloat16"}, "on cpu cannot run the model in bfloat16; use --dtype float32"),
        ({}, {"dtype": "float16"}, "on cpu cannot run the model in float16; use --dtype float32"),
        ({"device": "gpu"}, {}, "needs Paddle's GPU build.*paddlepaddle.org.cn"),
        ({"flash_attention": True}, {}, "flash_attention needs .* this is float32 on cpu"),
        ({"cuda_graphs": True}, {}, "cuda_graphs needs .* this is float32 on cpu"),
        ({"fused_layers": True}, {}, "fused_layers needs a GPU"),
        ({"cache_share": 0.5}, {"kv_cache_tokens": 64}, "set only one"),
    ],
)
async def test_refusals(tiny_llama, options, config, message):
    backend = PaddleBackend(PaddleOptions(**options))
    with pytest.raises(StartupError, match=message):
        await backend.load(LoadConfig(model=tiny_llama, **config))
    await backend.close()


@pytest.mark.parametrize("flag", ["device=cuda", "device=gpu:", "cache_share=0", "cache_share=1.5", "devise=cpu"])
def test_bad_options_are_refused(flag):
    with pytest.raises(StartupError, match=flag.partition("=")[0]):
        parse_options("paddle", PaddleOptions, [flag], {})


def test_options_come_from_flags_and_variables():
    options = parse_options("paddle", PaddleOptions, ["device=gpu:1"], {"SLOTSERVE_PADDLE_CACHE_SHARE": "0.25"})
    assert options == PaddleOptions(device="gpu:1", cache_share=0.25)
