"""The shared model on the cpu backend, against transformers."""

import json

import pytest

from slotserve.backends.cpu.library import built_levels
from tests.support.agreement import assert_matches_transformers
from tests.support.checkpoints import FAMILIES, SHAPE, edit_json, save_tiny, settings_for
from tests.support.engines import cpu

ROPES = {
    "default": {},
    "linear": {"factor": 4.0},
    "dynamic": {"factor": 4.0},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64},
    "yarn": {"factor": 8.0, "original_max_position_embeddings": 64},
    "longrope": {
        "factor": 8.0,
        "original_max_position_embeddings": 64,
        "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
        "long_factor": [1.0, 2.0, 3.0, 4.0, 5.0, 6.0],
    },
}


def test_the_kernels_are_built():
    assert "portable" in built_levels()


@pytest.mark.parametrize("family", FAMILIES)
async def test_family(tmp_path, family):
    oracle = save_tiny(tmp_path, family, **FAMILIES[family])
    for level in [*built_levels(), "numpy"]:
        await assert_matches_transformers(cpu(isa=level), tmp_path, oracle)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize(("tied", "shard"), [(True, None), (False, "60KB")])
async def test_storage(tmp_path, dtype, tied, shard):
    oracle = save_tiny(tmp_path, "llama", dtype=dtype, tie_word_embeddings=tied, shard=shard)
    assert (tmp_path / "model.safetensors.index.json").exists() == bool(shard)
    for level in [*built_levels(), "numpy"]:
        await assert_matches_transformers(cpu(isa=level), tmp_path, oracle)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
async def test_dtype_rounds_the_weights(tmp_path, dtype):
    save_tiny(tmp_path / "wide", "llama")
    oracle = save_tiny(tmp_path / "narrow", "llama", dtype=dtype)
    wide = save_tiny(tmp_path / "wide", "llama").state_dict()
    oracle.load_state_dict({name: weight for name, weight in wide.items() if weight.ndim == 1}, strict=False)
    await assert_matches_transformers(cpu(), tmp_path / "wide", oracle, dtype=dtype)


@pytest.mark.parametrize("kind", ROPES)
async def test_rope_scaling_in_both_config_layouts(tmp_path, kind):
    oracle = save_tiny(tmp_path, "llama", rope_parameters={"rope_type": kind, "rope_theta": 500.0, **ROPES[kind]})
    await assert_matches_transformers(cpu(), tmp_path, oracle, lengths=[150])
    scaling = {"type": kind, **ROPES[kind]} if ROPES[kind] else None
    edit_json(tmp_path / "config.json", remove=["rope_parameters"], rope_theta=500, rope_scaling=scaling)
    await assert_matches_transformers(cpu(), tmp_path, oracle, lengths=[150])


async def test_longrope_keeps_its_short_factors_for_a_short_context(tmp_path):
    oracle = save_tiny(tmp_path, "llama", rope_parameters={"rope_type": "longrope", **ROPES["longrope"]})
    await assert_matches_transformers(cpu(), tmp_path, oracle, lengths=[50], max_model_len=64)


async def test_gemma3_in_the_older_layout(tmp_path):
    ropes = {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 9000.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
    }
    oracle = save_tiny(tmp_path, "gemma3_text", **FAMILIES["gemma3_text"], rope_parameters=ropes)
    edit_json(
        tmp_path / "config.json",
        remove=["rope_parameters", "layer_types", "tie_word_embeddings"],
        rope_theta=9000,
        rope_local_base_freq=300,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
        sliding_window_pattern=2,
    )
    await assert_matches_transformers(cpu(), tmp_path, oracle)


async def test_the_text_model_inside_a_multimodal_gemma3(tmp_path):
    import transformers

    text = save_tiny(tmp_path / "text", "gemma3_text", **FAMILIES["gemma3_text"])
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    whole = transformers.Gemma3ForConditionalGeneration(
        transformers.Gemma3Config(text_config=text.config.to_dict(), vision_config=vision, mm_tokens_per_image=4)
    )
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(tmp_path / "whole")
    await assert_matches_transformers(cpu(), tmp_path / "whole", text)


async def test_olmo3_in_the_layout_of_its_release(tmp_path):
    """There `rope_scaling` is for the full layers alone, and the pattern of windows is left to the default."""
    yarn = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64, "attention_factor": 1.2}
    oracle = save_tiny(tmp_path, "olmo3", num_hidden_layers=4, sliding_window=25, rope_scaling=yarn)
    edit_json(tmp_path / "config.json", remove=["rope_parameters", "layer_types"], rope_theta=5e5, rope_scaling=yarn)
    await assert_matches_transformers(cpu(), tmp_path, oracle)


@pytest.mark.parametrize(("window", "pattern"), [(25, "LLLG"), (None, None)])
async def test_exaone4_in_the_layouts_of_its_releases(tmp_path, window, pattern):
    """The large one spells its pattern out. The small one has no window, and so has rope in every layer."""
    kinds = ["sliding_attention" if window else "full_attention", "full_attention"]
    ropes = {"rope_type": "llama3", "rope_theta": 500.0, **ROPES["llama3"]}
    oracle = save_tiny(tmp_path, "exaone4", sliding_window=window, layer_types=kinds, rope_parameters=ropes)
    edit_json(tmp_path / "config.json", sliding_window_pattern=pattern)
    await assert_matches_transformers(cpu(), tmp_path, oracle, lengths=[60])


@pytest.mark.parametrize("family", FAMILIES)
async def test_a_familys_defaults_are_those_of_transformers(tmp_path, family):
    shape = settings_for(family, "defaults")
    oracle = save_tiny(tmp_path, family, **shape)
    config = json.loads((tmp_path / "config.json").read_text())
    edit_json(tmp_path / "config.json", remove=set(config) - {"model_type", *SHAPE, *shape})
    await assert_matches_transformers(cpu(), tmp_path, oracle, lengths=[60])
