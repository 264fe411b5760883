import pytest

from slotserve.backends.ascend import AscendBackend
from slotserve.sampling import InvalidParameterError
from tests.support.vision import assert_pictures_match, save_tiny_vision

from .conftest import FUSABLE


@pytest.mark.parametrize(("chip", "family"), [("A2", "qwen3_vl"), ("A2", "gemma3"), ("310P", "idefics3")])
async def test_replies_match_transformers(npu, tmp_path, family):
    oracle = save_tiny_vision(tmp_path, family, **FUSABLE)
    await assert_pictures_match(AscendBackend(), tmp_path, oracle, tolerance=0.05, dtype="float16")


@pytest.mark.parametrize("chip", ["310P"])
async def test_a_310p_refuses_images_whose_tokens_see_each_other(npu, tmp_path):
    oracle = save_tiny_vision(tmp_path, "gemma3", **FUSABLE)
    with pytest.raises(InvalidParameterError, match="see each other"):
        await assert_pictures_match(AscendBackend(), tmp_path, oracle, dtype="float16")
