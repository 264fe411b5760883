"""KV gathered from real processes, and dealt out to them."""

import pytest

from tests.support.checkpoints import save_tiny, settings_for
from tests.support.transfer import assert_exchanges, assert_keeps_order, driving

from .helpers import PIPELINE, TENSOR, on_cpu

CONTEXT = {**TENSOR, "decode_context_parallel_size": 2, "cp_kv_cache_interleave_size": 4}


@pytest.mark.parametrize(
    ("family", "changes", "layout"),
    [
        (
            "qwen3_next",
            {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
            TENSOR | PIPELINE,
        ),
        ("gemma3_text", {"num_key_value_heads": 1}, CONTEXT),
    ],
    ids=["heads and stages", "contexts"],
)
async def test_a_split_model_exchanges_kv_with_a_whole_one(tmp_path, family, changes, layout):
    save_tiny(tmp_path, family, **settings_for(family, "split") | changes)
    await assert_exchanges(on_cpu(), tmp_path, threads=1, **layout)


async def test_reads_and_writes_keep_their_places_among_a_pipelines_steps(plain_model):
    async with driving(on_cpu(), plain_model, threads=1, **PIPELINE) as driver:
        await assert_keeps_order(driver)
