"""Configs of mixtures as they are released, and those that are refused."""

import json

import pytest

from slotserve.backends import CheckpointError
from slotserve.backends.model.families import read_architecture
from tests.support.checkpoints import FAMILIES, SHAPE


def read(folder, family, **changes):
    (folder / "config.json").write_text(json.dumps({"model_type": family} | SHAPE | FAMILIES.get(family, {}) | changes))
    return read_architecture(folder)


@pytest.mark.parametrize(("rotated", "head_size"), [(64, 128), (30, 44)])  # 30 / 44 * 44 is under 30
def test_minimax_m2_as_released(tmp_path, rotated, head_size):
    fp8 = {"quant_method": "fp8", "fmt": "float8_e4m3fn", "weight_block_size": [128, 128]}
    config = {"model_type": "minimax_m2", "num_local_experts": 8, "rotary_dim": rotated, "quantization_config": fp8}
    (tmp_path / "config.json").write_text(json.dumps(SHAPE | config | {"head_dim": head_size}))
    assert len(read_architecture(tmp_path).layers[0].mixer.rope.frequencies) == rotated // 2


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("glm4_moe", {"n_group": 5}, "n_group is 5"),
        ("glm4_moe", {"n_group": 12, "topk_group": 6}, "n_group is 12"),
        ("glm4_moe", {"topk_group": 4}, "topk_group is 4"),
        ("glm4_moe", {"topk_group": 1, "num_experts_per_tok": 5}, "topk_group is 1"),
        ("glm4_moe", {"num_experts_per_tok": 13}, "num_experts_per_tok exceeds the 12 experts"),
        ("glm4_moe", {"n_shared_experts": -1}, "n_shared_experts must be positive"),
        ("glm4_moe", {"scoring_func": "softmax"}, "scoring_func is 'softmax'"),
        ("glm4_moe", {"topk_method": "greedy"}, "topk_method is 'greedy'"),
        ("glm4_moe", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("glm4_moe", {"mlp_layer_types": ["dense"]}, "has 1 entries for 2 layers"),
        ("ernie4_5_moe", {"use_bias": True}, "use_bias is not supported"),
        ("ernie4_5_moe", {"moe_norm_min": 0.5}, "moe_norm_min is not supported"),
        ("deepseek_v32", {}, "'deepseek_v32', which needs what slotserve lacks: a sparse indexer$"),
        ("minimax_m3_vl_text", {}, "lacks: a sparse indexer$"),
        ("qwen4", {}, "lacks: a sparse indexer, hyper-connections$"),
        ("kimi_linear", {}, "lacks: Kimi delta attention"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(tmp_path, family, changes, message):
    with pytest.raises(CheckpointError, match=message):
        read(tmp_path, family, **changes)
