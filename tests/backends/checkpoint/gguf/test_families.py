"""Each family's GGUF, against transformers on the checkpoint that it was converted from, or on the GGUF itself."""

import itertools

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from slotserve.backends.checkpoint.gguf import families
from tests.support.agreement import assert_matches_transformers
from tests.support.checkpoints import FAMILIES, save_tiny
from tests.support.engines import cpu
from tests.support.gguf_files import ARCHITECTURES, converted, quantized, write

_LONG = {"original_max_position_embeddings": 64}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_LONG}
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.1, 1.2], "long_factor": [1.0, 3.0, 5.0], **_LONG}
_GEMMA_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 9000.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 10000.0},
}
# The usual tiny models, less what a GGUF cannot say, and with the ropes that their families are published with.
CHANGES = {
    "llama": {"rope_parameters": {"rope_theta": 500.0, **_LLAMA3}},
    "mistral": {"sliding_window": None},
    "mixtral": {"sliding_window": None},
    "qwen2": {"use_sliding_window": False, "rope_parameters": {"rope_type": "yarn", "factor": 8.0, **_LONG}},
    "qwen3_moe": {"mlp_only_layers": []},
    "smollm3": {"use_sliding_window": False, "no_rope_layer_interval": 4, "num_hidden_layers": 4},
    "gemma3_text": {
        "num_hidden_layers": 6,
        "layer_types": None,
        "query_pre_attn_scalar": 12,
        "rope_parameters": _GEMMA_ROPES,
    },
    "phi3": {"rope_parameters": _LONGROPE, **_LONG},
    "exaone4": {"rope_parameters": {"rope_theta": 500.0, **_LLAMA3}},
}


def test_every_family_is_in_the_table():
    assert {ARCHITECTURES.get(family, family) for family in FAMILIES} >= set(families.FAMILIES)


@pytest.mark.parametrize("family", [name for name in FAMILIES if ARCHITECTURES.get(name, name) in families.FAMILIES])
async def test_family(tmp_path, family):
    oracle = save_tiny(tmp_path, family, **FAMILIES[family] | CHANGES.get(family, {}))
    file = write(tmp_path / "model.gguf", *converted(tmp_path))
    await assert_matches_transformers(cpu(), file, oracle, lengths=[150])


async def test_olmo2_is_olmo3_without_a_window(tmp_path):
    oracle = save_tiny(tmp_path, "olmo2")
    await assert_matches_transformers(cpu(), write(tmp_path / "model.gguf", *converted(tmp_path)), oracle)


async def test_matrices_that_the_converter_was_asked_to_fuse(tmp_path):
    oracle = save_tiny(tmp_path, "mixtral", **FAMILIES["mixtral"] | CHANGES["mixtral"])
    metadata, tensors = converted(tmp_path)
    fusions = {"attn_qkv": ("attn_q", "attn_k", "attn_v"), "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps")}
    for layer, (fused, names) in itertools.product(range(2), fusions.items()):
        pieces = [tensors.pop(f"blk.{layer}.{name}.weight") for name in names]
        tensors[f"blk.{layer}.{fused}.weight"] = np.concatenate(pieces, axis=-2)
    await assert_matches_transformers(cpu(), write(tmp_path / "model.gguf", metadata, tensors), oracle)


async def test_a_mix_of_types_against_transformers_reading_the_same_file(tmp_path):
    import torch
    from transformers import AutoModelForCausalLM

    from slotserve.backends.paddle import PaddleBackend
    from tests.backends.torch.helpers import backend as torch_backend

    shape = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8, "head_dim": 32}
    save_tiny(tmp_path / "original", "llama", **shape)
    metadata, tensors = converted(tmp_path / "original")
    rng = np.random.default_rng(0)
    kinds = itertools.cycle(Type[name] for name in "Q4_K Q6_K Q5_K Q8_0 Q5_0 IQ4_XS Q4_0 Q5_1 IQ4_NL Q3_K".split())
    tensors |= {name: quantized(tensors[name] / 3, next(kinds), rng) for name in tensors if tensors[name].ndim == 2}
    file = write(tmp_path / "model.gguf", {**metadata, "llama.vocab_size": 203}, tensors)
    oracle = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=file.name, dtype=torch.float32)
    await assert_matches_transformers(cpu(), file, oracle.requires_grad_(False), dtype="float32")
    await assert_matches_transformers(cpu(), file, oracle, tolerance=0.3)  # packed, with activations in 8 bits
    for backend in (torch_backend(), PaddleBackend(PaddleBackend.Options(device="cpu"))):
        await assert_matches_transformers(backend, file, oracle, lengths=[20])
