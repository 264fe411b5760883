import pytest

from slotserve.backends.paddle import PaddleBackend, PaddleOptions
from tests.support.vision import assert_pictures_match, save_tiny_vision


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma4"])
async def test_the_portable_operators(tmp_path, family):
    await assert_pictures_match(PaddleBackend(), tmp_path, save_tiny_vision(tmp_path, family), threads=1)


async def test_fused_attention_gives_way_where_tokens_see_ahead(tmp_path, gpu):
    oracle = save_tiny_vision(tmp_path, "gemma3", head_dim=32, sliding_window=300)
    await assert_pictures_match(
        PaddleBackend(PaddleOptions()), tmp_path, oracle, tolerance=0.05, dtype="float16", threads=1
    )
