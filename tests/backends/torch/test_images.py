import pytest

from slotserve.server import Model, ModelSettings
from tests.support.vision import assert_pictures_match, assert_sees_as_transformers, picture, save_tiny_vision

from .helpers import backend


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma4"])
async def test_the_portable_operators(tmp_path, family):
    await assert_pictures_match(backend(), tmp_path, save_tiny_vision(tmp_path, family), dtype="float32")


async def test_with_kernels_graphs_and_steps_in_flight(tmp_path, cuda, warnings):
    layers = {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2, "num_key_value_heads": 1}
    oracle = save_tiny_vision(tmp_path, "gemma3", **layers)
    sizes = {"max_num_batched_tokens": 4, "max_num_seqs": 1, "max_model_len": 72, "kv_cache_tokens": 160}
    settings = ModelSettings(model=tmp_path, dtype="float32", async_scheduling=True, **sizes)
    async with Model(settings, backend=backend("cuda")) as model:
        await assert_sees_as_transformers(model, oracle, [picture(0, 24, 16)])
    assert warnings() == []
