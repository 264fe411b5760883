"""Models with recurrent layers, split across real processes."""

import pytest

from slotserve.backends import LoadConfig, StartupError
from tests.support.agreement import assert_matches_transformers
from tests.support.checkpoints import save_tiny
from tests.support.contract import assert_contract

from .helpers import PIPELINE, TENSOR, on_cpu


async def test_tensor_parallelism_with_steps_in_flight(checkpoint):
    config = {"threads": 1, "async_scheduling": True, **TENSOR}
    await assert_matches_transformers(on_cpu(), *checkpoint("qwen3_next"), **config)


async def test_the_contract_where_one_stage_has_the_states_and_the_other_the_keys(tmp_path):
    save_tiny(tmp_path, "lfm2", layer_types=["conv", "full_attention"])
    await assert_contract(on_cpu(), tmp_path, threads=1, **PIPELINE)


@pytest.mark.parametrize(
    ("layout", "problem"),
    [
        ({"tensor_parallel_size": 4}, "6 key heads in a recurrent layer"),
        ({"tensor_parallel_size": 6, "decode_context_parallel_size": 3}, "does not apply to a model with recurrent"),
    ],
)
async def test_a_layout_that_cannot_work_is_refused(checkpoint, layout, problem):
    backend = on_cpu()
    with pytest.raises(StartupError, match=problem):
        await backend.check_config(LoadConfig(model=checkpoint("qwen3_next")[0], **layout))
    await backend.close()
