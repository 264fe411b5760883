"""Latent attention on cpu: what it caches, what it refuses, and its families as they are released."""

import json

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn
from safetensors.numpy import load_file, save_file

from slotserve.backends import CheckpointError
from slotserve.backends.checkpoint import open_weights
from slotserve.backends.model import Loader
from slotserve.backends.model.families import read_architecture
from slotserve.backends.model.reference import NumpyOps
from tests.support.agreement import assert_matches_transformers
from tests.support.checkpoints import FAMILIES, edit_json, save_tiny
from tests.support.engines import cpu, running_engine

pytestmark = pytest.mark.slow

BLOCK = 32


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepseek")
    return folder, save_tiny(folder, "deepseek_v3", **FAMILIES["deepseek_v3"])


def test_a_token_takes_one_latent_and_one_rope_key(deepseek):
    spec = read_architecture(deepseek[0])
    with open_weights(deepseek[0]) as weights:
        model = spec.build(Loader(weights, NumpyOps(block_size=1), 8, spec.windows))
    assert model.block_bytes == (len(spec.layers) * (44 + 12) * 4,)


async def test_an_adapter_of_the_folded_matrix_is_refused_by_name(deepseek, tmp_path):
    from tests.support.adapters import save_adapter

    save_adapter(tmp_path, deepseek[0], 0, target_modules=["kv_b_proj"])
    with pytest.raises(CheckpointError, match=r"kv_b_proj\.lora_A.* latent attention's kv_b_proj take none"):
        async with running_engine(cpu(), deepseek[0], adapters={"a": tmp_path}):
            pass


async def test_deepseek_in_fp8_blocks_with_a_draft_layer(tmp_path):
    """As in the release, the matrices' sizes are no multiple of a block, and the config has the older rope fields."""
    from transformers import AutoModelForCausalLM

    save_tiny(tmp_path, "deepseek_v3", **FAMILIES["deepseek_v3"])
    plain, rng = load_file(tmp_path / "model.safetensors"), np.random.default_rng(0)
    stored = plain | {"model.layers.2.eh_proj.weight": np.ones((2, 2), "f")}
    for name in (name for name in plain if name.endswith(("_proj.weight", "_mqa.weight"))):
        rows, columns = plain[name].shape
        scales = rng.uniform(0.01, 0.03, (-(-rows // BLOCK), -(-columns // BLOCK))).astype("f")
        spread = np.kron(scales, np.ones((BLOCK, BLOCK), "f"))[:rows, :columns]
        stored |= {name: (plain[name] / spread).astype(float8_e4m3fn), f"{name}_scale_inv": scales}
        plain[name] = stored[name].astype("f") * spread
    save_file(plain, tmp_path / "model.safetensors", {"format": "pt"})
    oracle = AutoModelForCausalLM.from_pretrained(tmp_path).requires_grad_(False)
    (released := tmp_path / "released").mkdir()
    save_file(stored, released / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    ropes = config.pop("rope_parameters")
    config |= {"rope_theta": ropes.pop("rope_theta"), "rope_scaling": {"type": ropes.pop("rope_type"), **ropes}}
    config["quantization_config"] = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [BLOCK, BLOCK]}
    (released / "config.json").write_text(json.dumps(config))
    await assert_matches_transformers(cpu(), released, oracle)


async def test_the_text_model_inside_kimi_k25(deepseek, tmp_path):
    import transformers

    text = deepseek[1]
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Kimi_K25Config(
        text_config=text.config.to_dict(), vision_config=vision, projection_hidden_size=8, tie_word_embeddings=False
    )
    whole = transformers.Kimi_K25ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(tmp_path)
    assert "language_model.model.norm.weight" in load_file(tmp_path / "model.safetensors")
    edit_json(tmp_path / "config.json", text_config=text.config.to_dict() | {"model_type": "kimi_k2"})
    await assert_matches_transformers(cpu(), tmp_path, text, lengths=[40])
