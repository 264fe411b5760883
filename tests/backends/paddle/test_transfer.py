"""KV in and out of Paddle's caches."""

import pytest

from slotserve.backends.paddle import PaddleBackend
from tests.support.checkpoints import FAMILIES, save_tiny
from tests.support.transfer import assert_exchanges


@pytest.mark.parametrize("family", ["deepseek_v3", "nemotron_h"])
async def test_on_the_cpu(tmp_path, family):
    save_tiny(tmp_path, family, **FAMILIES[family])
    await assert_exchanges(PaddleBackend(), tmp_path, threads=1)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 3e-3), ("bfloat16", 3e-2)])
async def test_with_the_paged_operator_and_graphs(gpu, tiny_llama, dtype, tolerance):
    config = {"threads": 1, "dtype": dtype}
    await assert_exchanges(PaddleBackend(), tiny_llama, dtype_of_cache=dtype, tolerance=tolerance, **config)
    assert gpu.graphs.replays
