"""The packed kernels in graphs, on two ranks or with an adapter."""

import numpy as np
import pytest

from slotserve.backends.torch.cuda.recorder import Recorder
from slotserve.backends.torch.options import TorchOptions
from slotserve.sampling import SamplingParams
from slotserve.server.engine import Job
from slotserve.server.engine.job import Adapter
from tests.support.adapters import save_adapter
from tests.support.checkpoints import oracle_logprobs
from tests.support.engines import complete, running_engine
from tests.support.quantized import save_awq

from ..stand_in import skip_kernel_checks
from .graph_ranks import StandInRanks
from .helpers import TENSOR

SMALL = {"dtype": "float32", "max_num_batched_tokens": 1, "max_model_len": 16, "kv_cache_tokens": 64, "threads": 1}


@pytest.mark.parametrize("feature", ["two ranks", "an adapter"])
async def test_packed_weights_in_graphs(tmp_path, stand_in, monkeypatch, warnings, feature):
    skip_kernel_checks(monkeypatch)
    shape = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    saved = save_awq(tmp_path, group_size=8, family="qwen2", num_key_value_heads=2, **shape)
    oracle, adapter, settings = saved.oracle(), {}, TENSOR
    if feature == "an adapter":
        oracle = save_adapter(tmp_path / "adapter", saved.plain, 1)
        adapter, settings = {"adapter": Adapter(1, b"1")}, {"adapters": {"a": tmp_path / "adapter"}}
    replays, replay = [], Recorder.replay
    monkeypatch.setattr(Recorder, "replay", lambda *args: replays.append(1) or replay(*args))
    job = Job([5, 6], SamplingParams(max_tokens=2, temperature=0, logprobs=0), **adapter)
    served = StandInRanks(TorchOptions(device="cuda", cuda_graphs=True))
    async with running_engine(served, saved.folder, **SMALL, **settings) as engine:
        replays.clear()
        output = await complete(engine, job)
    expected = oracle_logprobs(oracle, [5, 6, *output.tokens])[1:-1].max(1)
    np.testing.assert_allclose([entry.logprob for entry in output.logprobs], expected, atol=5e-4)
    assert len(replays) >= 3
    assert warnings() == []
