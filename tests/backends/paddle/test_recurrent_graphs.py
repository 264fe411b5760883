import pytest

from slotserve.backends.paddle import PaddleBackend, PaddleOptions
from tests.support.agreement import assert_matches_transformers
from tests.support.checkpoints import FAMILIES, save_tiny

from .support import warnings_in
from .test_graphs import CONFIG


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2"])
async def test_padded_replays_match_transformers(gpu, caplog, tmp_path, family):
    """In float16 this Qwen is off by just over 0.05, with graphs or without."""
    oracle = save_tiny(tmp_path, family, dtype="float16", **FAMILIES[family] | {"head_dim": 32})
    backend = PaddleBackend(PaddleOptions(cuda_graphs=True))
    await assert_matches_transformers(backend, tmp_path, oracle, tolerance=0.1, lengths=(60, 9, 1), **CONFIG)
    checks = 2 * 2 * 4  # two steps of each size, before the cache is sized and after
    assert gpu.graphs.replays >= checks + 10
    assert warnings_in(caplog) == []
