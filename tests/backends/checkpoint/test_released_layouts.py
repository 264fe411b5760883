"""The ways in which releases nest, name and stack what transformers would save plainly."""

import json

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn
from safetensors.numpy import load_file, save_file

from slotserve.backends import CheckpointError
from slotserve.backends.checkpoint import open_weights
from slotserve.backends.checkpoint.adapters import read_adapter
from slotserve.backends.model.families import read_architecture
from slotserve.server.text.defaults import read_defaults
from tests.support.agreement import assert_matches_transformers
from tests.support.checkpoints import FAMILIES, edit_json, save_tiny
from tests.support.engines import cpu

EXPERTS = "model.layers.0.mlp.experts"


def save(folder, tensors, **config):
    save_file({name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.slow
async def test_experts_that_transformers_leaves_stacked(tmp_path):
    oracle = save_tiny(tmp_path / "apart", "qwen3_moe", **FAMILIES["qwen3_moe"])
    oracle.save_pretrained(tmp_path, save_original_format=False)
    assert f"{EXPERTS}.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    await assert_matches_transformers(cpu(), tmp_path, oracle, lengths=[20])


@pytest.mark.parametrize(("hidden", "inner"), [(6, 4), (8, 4), (4, 4)])  # the last two each make one stack square
@pytest.mark.parametrize("layout", ["outputs first", "inputs first", "gpt_oss"])
def test_a_stack_is_read_whichever_way_it_lies(tmp_path, hidden, inner, layout):
    rng = np.random.default_rng(0)
    gate_up, down = rng.random((3, 2 * inner, hidden), "f"), rng.random((3, hidden, inner), "f")
    bias = rng.random((3, 2 * inner), "f")
    stacks = {"gate_up_proj": gate_up, "down_proj": down}
    if layout != "outputs first":
        stacks = {name: stack.transpose(0, 2, 1) for name, stack in stacks.items()}
    stacks["gate_up_proj_bias"] = bias
    save(tmp_path, {f"{EXPERTS}.{name}": stack for name, stack in stacks.items()}, model_type=layout)
    rows = {"gate_proj": np.s_[::2], "up_proj": np.s_[1::2]} if layout == "gpt_oss" else {"gate_up_proj": np.s_[:]}
    expected = {"down_proj.weight": down[2]}
    for module, own in rows.items():
        expected |= {f"{module}.weight": gate_up[2, own], f"{module}.bias": bias[2, own]}
    with open_weights(tmp_path) as weights:
        assert len(weights.names) == 3 * len(expected)
        for name, tensor in expected.items():
            part = weights.read(f"{EXPERTS}.2.{name}", *tensor.shape, part=(slice(1, 3),))
            np.testing.assert_array_equal(part, tensor[1:3])
        with pytest.raises(CheckpointError, match=r"experts\.down_proj holds .*1\.down_proj\.weight, which is \["):
            weights.read(f"{EXPERTS}.1.down_proj.weight", 1, 1)


@pytest.mark.parametrize(("block", "inputs_first"), [([4, 2], False), ([4, 2], True), (None, False)])
def test_stacks_in_fp8(tmp_path, block, inputs_first):
    rng, tensors, expected = np.random.default_rng(0), {}, {}
    for name, shape in {"gate_up_proj": (8, 12), "down_proj": (12, 4)}.items():
        codes = rng.standard_normal((3, *shape)).astype(float8_e4m3fn)
        size = block or shape
        scales = rng.random((3, shape[0] // size[0], shape[1] // size[1]), "f")
        expected[name] = codes[1].astype("f") * np.kron(scales[1], np.ones(size, "f"))
        for ending, stack in {"": codes, "_scale_inv": scales}.items():
            tensors[f"{EXPERTS}.{name}{ending}"] = stack.transpose(0, 2, 1) if inputs_first else stack
        tensors[f"{EXPERTS}.{name}_activation_scale"] = np.ones(3, "f")
    save(tmp_path, tensors, quantization_config={"quant_method": "fp8", "weight_block_size": block})
    with open_weights(tmp_path) as weights:
        assert len(weights.names) == 6
        for name, matrix in expected.items():
            np.testing.assert_array_equal(weights.read(f"{EXPERTS}.1.{name}.weight", *matrix.shape), matrix)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prefix", "head", "tied"),
    [("model.language_model.", "", False), ("language_model.model.", "language_model.", True)],
)
async def test_a_decoder_among_side_models(tmp_path, prefix, head, tied):
    """The two configs disagree on tying, so the tensors decide."""
    oracle = save_tiny(tmp_path, "qwen3", tie_word_embeddings=tied)
    tensors = {
        name.replace("model.", prefix).replace("lm_head", f"{head}lm_head"): tensor
        for name, tensor in load_file(tmp_path / "model.safetensors").items()
    }
    others = ["model.visual.a", "model.audio_tower.a", "model.embed_vision.a", "mtp.layers.0.a", "model.mtp_block.0.a"]
    text = json.loads((tmp_path / "config.json").read_text()) | {"eos_token_id": 7, "dtype": None}
    outer = {"model_type": "gemma3", "tie_word_embeddings": not tied, "eos_token_id": 9, "torch_dtype": "float16"}
    save(tmp_path, tensors | dict.fromkeys(others, np.ones(1, "f")), text_config=text, **outer)
    await assert_matches_transformers(cpu(), tmp_path, oracle, lengths=[20])
    assert read_defaults(tmp_path, None).end_ids == {7, 9}
    assert read_architecture(tmp_path).dtype == "float16"
    edit_json(tmp_path / "config.json", text_config={"model_type": "other"})
    with pytest.raises(CheckpointError, match=r"text_config\.model_type is 'other'"):
        read_architecture(tmp_path)


@pytest.mark.parametrize("prefix", ["model.language_model", "language_model.model", "backbone"])
def test_an_adapter_under_a_prefix(tmp_path, prefix):
    modules = [f"{each}.layers.0.self_attn.q_proj" for each in (prefix, "mtp", "model.audio_tower")]
    tensors = {
        f"base_model.model.{module}.lora_{half}.weight": np.full((1, 1), number, "f")
        for number, module in enumerate(modules, 1)
        for half in "AB"
    }
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"alpha_pattern": {modules[0]: 3}}))
    (pair,) = read_adapter(tmp_path, {"model.layers.0.self_attn.q_proj": (1, 1)}, 100).values()
    assert pair.up @ pair.down == 3
