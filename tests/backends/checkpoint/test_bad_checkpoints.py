import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from slotserve.backends import StartupError
from tests.support.checkpoints import edit_json, save_tiny
from tests.support.engines import cpu, running_engine


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    save_tiny(folder, "llama")
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


async def refusal(folder, **config):
    with pytest.raises(StartupError) as caught:
        async with running_engine(cpu(), folder, **config):
            pass
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "mamba"}, "model_type is 'mamba'; supported: llama"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "72"}, "hidden_size is not valid"),
        ({"num_attention_heads": 0}, "num_attention_heads must be positive"),
        ({"num_key_value_heads": 4}, "num_key_value_heads is 4"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000, over the limit of 4096"),
        ({"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ({"rope_parameters": {"rope_type": "novel"}}, "rope_parameters.rope_type is 'novel'"),
        ({"rope_scaling": {"type": "linear"}}, "rope_scaling.factor is missing"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantization_config.quant_method is 'hqq'"),
        ({"intermediate_size": 64}, "gate_proj.weight is [100, 72]; the model's config.json implies [64, 72]"),
        ({"num_hidden_layers": 3}, "model.safetensors: tensor model.layers.2.self_attn.q_proj.weight is missing"),
    ],
)
async def test_a_bad_config_is_named(folder, change, named):
    edit_json(folder / "config.json", **change)
    assert named in await refusal(folder)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
@pytest.mark.parametrize("damage", ["missing", "empty", "cut", "pointer"])
async def test_a_damaged_file_is_named(folder, name, damage):
    content = (folder / name).read_bytes()
    (folder / name).unlink()
    if damage != "missing":
        (folder / name).write_bytes(
            {"empty": b"", "cut": content[:-40], "pointer": b"version 1\noid sha256:00"}[damage]
        )
    assert name in await refusal(folder)


async def test_a_missing_shard_is_named(tmp_path):
    save_tiny(tmp_path, "llama", shard="60KB")
    shard = next(tmp_path.glob("model-00002-*"))
    shard.unlink()
    assert shard.name in await refusal(tmp_path)


async def test_integer_weights_are_refused(folder):
    tensors = load_file(folder / "model.safetensors")
    save_file({**tensors, "lm_head.weight": tensors["lm_head.weight"].astype(np.int8)}, folder / "model.safetensors")
    assert "lm_head.weight is I8" in await refusal(folder)


async def test_limits_that_cannot_hold_are_refused_with_the_numbers(folder):
    assert "513 exceeds the model's limit of 512" in await refusal(folder, max_model_len=513)
    assert "300 does not fit a KV cache of 256" in await refusal(folder, max_model_len=300, kv_cache_tokens=256)
    assert "MiB are free" in await refusal(folder, kv_cache_tokens=2**40)


async def test_an_unset_context_shrinks_to_the_cache(folder, caplog):
    async with running_engine(cpu(), folder, kv_cache_tokens=100) as engine:
        assert engine.limits.max_model_len == 100
    assert "shrinks from 512 to 100" in caplog.text
