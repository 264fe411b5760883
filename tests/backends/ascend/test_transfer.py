"""KV in and out of each of the NPUs' cache layouts."""

import pytest

from slotserve.backends.ascend.attention_310p import NzAttention, ScatteredAttention
from slotserve.backends.ascend.attention_a2 import InferAttention
from slotserve.backends.ascend.attention_options import InferLatent
from slotserve.backends.ascend.recurrence import FusedDeltaRule
from tests.support.checkpoints import save_tiny, settings_for
from tests.support.transfer import assert_exchanges

from .test_chips import Watched


class Noting(Watched):
    async def load(self, config):
        limits = await super().load(config)
        model = self.loaded.runners[0].model
        self.kinds = {type(layer) for _, layer in (*model.attentions, *model.recurrences)}
        return limits


@pytest.mark.parametrize(
    ("chip", "family", "changes", "dtype", "kind"),
    [
        ("A2", "llama", {}, "float16", InferAttention),
        ("A2", "deepseek_v3", {}, "float16", InferLatent),
        ("A3", "qwen3_5_text", {}, "bfloat16", FusedDeltaRule),
        ("310P", "llama", {"head_dim": 256}, "float16", NzAttention),  # two kernel blocks to a block
        ("310P", "mistral", {}, "float16", ScatteredAttention),
    ],
)
async def test_each_layout(npu, chip, family, changes, dtype, kind, tmp_path):
    save_tiny(tmp_path, family, dtype=dtype, **settings_for(family, "npu") | changes)
    backend, tolerance = Noting(npu), {"float16": 5e-3, "bfloat16": 4e-2}[dtype]
    await assert_exchanges(backend, tmp_path, dtype=dtype, dtype_of_cache=dtype, tolerance=tolerance)
    assert kind in backend.kinds
    assert backend.replays or kind is ScatteredAttention  # graphs see what was written
