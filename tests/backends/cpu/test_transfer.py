"""KV in the layouts of each instruction level."""

import pytest

from slotserve.backends.cpu.library import built_levels
from tests.support.checkpoints import FAMILIES, save_tiny
from tests.support.engines import cpu
from tests.support.transfer import assert_exchanges


@pytest.mark.parametrize("isa", built_levels())
@pytest.mark.parametrize(("kv_dtype", "tolerance"), [("float32", 1e-4), ("float16", 2e-3)])
async def test_the_kernels_exchange_kv_with_the_reference(plain_model, isa, kv_dtype, tolerance):
    await assert_exchanges(cpu(isa=isa, kv_dtype=kv_dtype), plain_model, dtype_of_cache=kv_dtype, tolerance=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma4_text", "gpt_oss", "deepseek_v3", "qwen3_next", "nemotron_h", "lfm2"])
async def test_every_kind_of_layer_exchanges_what_it_keeps(tmp_path, family):
    wider_than_a_strip = {"linear_value_head_dim": 37} if family == "qwen3_next" else {}
    save_tiny(tmp_path, family, **FAMILIES[family] | wider_than_a_strip)
    for isa in built_levels():
        await assert_exchanges(cpu(isa=isa), tmp_path)
