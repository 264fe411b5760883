"""Each family's tower, preprocessing and decoder, against transformers."""

import numpy as np
import pytest

from slotserve.backends.model.vision import read_vision
from tests.support.engines import cpu
from tests.support.vision import TEXT_CONFIGS, assert_pictures_match, picture, save_tiny_vision

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("family", TEXT_CONFIGS)
async def test_replies_match_transformers(tmp_path, family):
    oracle = save_tiny_vision(tmp_path, family)
    await assert_pictures_match(cpu(), tmp_path, oracle)
    if family in ("qwen3_vl", "gemma4"):
        await assert_pictures_match(cpu(isa="numpy"), tmp_path, oracle)


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "gemma3", "gemma4"])
def test_any_size_gives_the_values_of_transformers(tmp_path, family):
    processor = save_tiny_vision(tmp_path, family).processor.image_processor
    spec = read_vision(tmp_path)
    for width, height in [(1, 1), (199, 1), (2, 199), *np.random.default_rng(0).integers(1, 200, (25, 2)).tolist()]:
        image = picture(width, width, height)
        views = spec.views(image)
        assert [view.size for view in views] == spec.layout(image.size).views
        ours = np.stack([spec.patches(np.asarray(view), spec.places(spec.grid(view.size))) for view in views]).ravel()
        theirs = np.asarray(processor([image])["pixel_values"])
        if family == "qwen3_vl":
            ours = ours.repeat(2)  # for its two frames
        if family == "gemma4":
            theirs = 2 * (theirs.ravel()[: len(ours)] - 0.5)  # without the padding
        np.testing.assert_array_equal(np.sort(ours), np.sort(theirs.ravel()))  # the replies show their order
