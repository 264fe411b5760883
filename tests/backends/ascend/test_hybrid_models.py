"""Models with recurrent layers pass the contract."""

import pytest

from tests.support.checkpoints import save_tiny, settings_for
from tests.support.contract import assert_contract

from .test_chips import Watched


@pytest.mark.parametrize(("chip", "family"), [("A2", "qwen3_5_text"), ("310P", "nemotron_h")])
async def test_contract(npu, chip, family, tmp_path):
    save_tiny(tmp_path, family, dtype="float16", **settings_for(family, "npu"))
    await assert_contract(Watched(npu), tmp_path, dtype="float16")
