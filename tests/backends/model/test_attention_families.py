"""What Gemma 4, gpt-oss and Mistral 3 have beyond their entries in `FAMILIES`, in the layouts of their releases."""

import json

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn
from safetensors.numpy import load_file, save_file

from slotserve.backends import CheckpointError
from slotserve.backends.model.families import read_architecture
from tests.support.agreement import assert_matches_transformers
from tests.support.checkpoints import FAMILIES, SHAPE, edit_json, save_tiny
from tests.support.engines import cpu

pytestmark = pytest.mark.slow


def nest(folder, wrapper, prefix, tensors, others, *, remove=(), **text):
    """Makes a saved decoder the text model of a multimodal one."""
    renamed = {name.replace("model.", prefix, 1): tensor for name, tensor in tensors.items()}
    save_file(renamed | dict.fromkeys(others, np.ones(1, "f")), folder / "model.safetensors")
    edit_json(folder / "config.json", remove=remove, **text)
    config = {"model_type": wrapper, "text_config": json.loads((folder / "config.json").read_text())}
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(("family", "wrapper"), [("gemma4_text", "gemma4"), ("gemma4_unified_text", "gemma4_unified")])
async def test_gemma4_as_released(tmp_path, family, wrapper):
    """With heads of the real sizes, and the unused keys and values of layers that read another's."""
    sizes = {"global_head_dim": 512, "num_global_key_value_heads": 1}
    settings = FAMILIES[family] | sizes | {"head_dim": 256, "num_attention_heads": 2, "enable_moe_block": False}
    oracle = save_tiny(tmp_path, family, **settings)
    unused = [f"model.language_model.layers.4.self_attn.{name}.weight" for name in ("k_proj", "v_proj", "k_norm")]
    others = ["model.embed_vision.embedding_projection.weight", "model.vision_embedder.pos_embedding", *unused]
    tensors = load_file(tmp_path / "model.safetensors")
    nest(tmp_path, wrapper, "model.language_model.", tensors, others, remove=["per_layer_config"], **sizes)
    await assert_matches_transformers(cpu(), tmp_path, oracle, lengths=[70], tolerance=2e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_kv_shared_layers": 4}, "num_kv_shared_layers is 4, and must leave a layer of each type"),
        ({"num_kv_shared_layers": -1}, "num_kv_shared_layers is -1"),
        ({"per_layer_config": {"04": {"head_dim": 8}}}, "gives layer 4 another shape than the cache that it reads"),
        ({"per_layer_config": {"0": {"sliding_window": 8}}}, r"per_layer_config\.0\.sliding_window cannot differ"),
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention is not supported"),
        ({"vocab_size_per_layer_input": 9}, "vocab_size_per_layer_input is less than vocab_size"),
        ({"final_logit_softcapping": -1}, "final_logit_softcapping must be positive"),
    ],
)
def test_a_bad_gemma4_config(tmp_path, change, message):
    config = {"model_type": "gemma4_text", **SHAPE, **FAMILIES["gemma4_text"], **change}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(CheckpointError, match=message):
        read_architecture(tmp_path)


async def test_gpt_oss_in_mxfp4(tmp_path):
    """transformers' own function widens the experts for the oracle."""
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    oracle = save_tiny(tmp_path, "gpt_oss", **FAMILIES["gpt_oss"], hidden_size=64, intermediate_size=96)
    tensors, rng = load_file(tmp_path / "model.safetensors"), np.random.default_rng(0)
    for name, weight in oracle.named_parameters():
        if name.endswith(("gate_up_proj", "down_proj")):
            experts, inputs, outputs = tensors.pop(name).shape
            blocks = tensors[f"{name}_blocks"] = rng.integers(256, size=(experts, outputs, inputs // 32, 16), dtype="B")
            scales = tensors[f"{name}_scales"] = rng.integers(121, 124, blocks.shape[:-1], dtype="B")
            weight.copy_(convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales), dtype=torch.float32))
    save_file(tensors, tmp_path / "model.safetensors")
    plain = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": plain})
    await assert_matches_transformers(cpu(), tmp_path, oracle, lengths=[70], dtype="float32")


@pytest.mark.parametrize("family", ["mistral", "ministral3"])
async def test_mistral3_in_fp8(tmp_path, family):
    """One scale for each matrix, beside a scale for its activations."""
    oracle = save_tiny(tmp_path, family, **FAMILIES[family], tie_word_embeddings=True)
    tensors = load_file(tmp_path / "model.safetensors")
    for name, weight in oracle.named_parameters():
        if name.endswith("_proj.weight"):
            scale = np.array(np.abs(tensors[name]).max() / 448, "f")
            tensors[name] = (tensors[name] / scale).astype(float8_e4m3fn)
            tensors |= {f"{name}_scale_inv": scale, name.replace("weight", "activation_scale"): np.ones((), "f")}
            weight.numpy()[:] = tensors[name].astype("f") * scale
    others = ["vision_tower.ln_pre.weight", "multi_modal_projector.norm.weight"]
    nest(tmp_path, "mistral3", "language_model.model.", tensors, others)
    quantization = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    edit_json(tmp_path / "config.json", quantization_config=quantization)
    await assert_matches_transformers(cpu(), tmp_path, oracle, lengths=[70])
