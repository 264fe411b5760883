"""Recurrent layers' fused and interleaved matrices, when they are quantized."""

import pytest

from tests.backends.torch.helpers import backend as torch_backend
from tests.backends.torch.parallel.test_shards import assert_agrees
from tests.support import quantized
from tests.support.agreement import assert_matches_transformers
from tests.support.checkpoints import FAMILIES
from tests.support.engines import cpu

_WIDE = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 32, "linear_value_head_dim": 32}


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next"])
async def test_large_projections_packed_beside_small_plain_ones(tmp_path, monkeypatch, family):
    large = ("_qkv.weight", "_z.weight", "_qkvz.weight", "attn.out_proj.weight", "q_proj.weight")
    monkeypatch.setattr(quantized, "is_projection", lambda name: name.endswith(large))
    schemes = {"": quantized.scheme("W4A16", group_size=32)}
    saved = quantized.save_compressed(tmp_path, schemes, family=family, **FAMILIES[family] | _WIDE)
    oracle = saved.oracle()
    await assert_matches_transformers(cpu(), saved.folder, oracle, lengths=[20], dtype="float32")
    await assert_matches_transformers(torch_backend(), saved.folder, oracle, lengths=[20], gpu_weights_percent=0.4)
    assert_agrees(saved.folder, oracle, 2, 1)
    if family == "qwen3_5_text":  # rounded activations would flip a close choice of experts
        await assert_matches_transformers(cpu(), saved.folder, oracle, lengths=[20], tolerance=0.3)
