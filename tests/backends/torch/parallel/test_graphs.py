"""CUDA graphs that hold the collectives of tensor parallelism."""

import logging

import pytest

from slotserve.backends import StartupError
from slotserve.backends.torch.cuda.graphs import GraphRunner
from slotserve.backends.torch.cuda.recorder import Recorder
from slotserve.backends.torch.options import TorchOptions
from tests.support.agreement import assert_matches_transformers

from ..stand_in import skip_kernel_checks
from .graph_ranks import DriftingRank, SpoiltRank, StandInRanks, UncapturableRank
from .helpers import PIPELINE, TENSOR

SMALL = {"dtype": "float32", "max_num_batched_tokens": 2, "max_model_len": 32, "kv_cache_tokens": 64, "threads": 1}


@pytest.mark.parametrize(
    ("kind", "kinds_kept", "said"),
    [
        (StandInRanks, {True, False}, "3 CUDA graphs captured and checked"),
        (SpoiltRank, {True}, "another rank's capture failed"),
        (DriftingRank, set(), "without them: on another rank"),
        (UncapturableRank, set(), "another rank cannot have them"),
    ],
)
async def test_ranks_replay_and_fall_back_together(checkpoint, stand_in, monkeypatch, caplog, kind, kinds_kept, said):
    caplog.set_level(logging.INFO)
    skip_kernel_checks(monkeypatch)
    replayed = set()
    allocate, replay = GraphRunner.allocate, Recorder.replay
    monkeypatch.setattr(GraphRunner, "allocate", lambda *args: allocate(*args) or replayed.clear())
    monkeypatch.setattr(Recorder, "replay", lambda *args: replayed.add(args[2].only_decodes) or replay(*args))
    model = checkpoint("llama", num_hidden_layers=1, num_key_value_heads=1)
    # Where all goes well, the graphs hold the collectives of context parallelism too.
    layout = {**TENSOR, "decode_context_parallel_size": 2 if kind is StandInRanks else 1}
    await assert_matches_transformers(kind(TorchOptions(device="cuda")), *model, lengths=(3,), **SMALL, **layout)
    assert replayed == kinds_kept
    assert said in caplog.text
    assert stand_in.graphs_at_leaving == 0


async def test_pipeline_stages_are_refused_graphs_by_name(checkpoint, stand_in, monkeypatch):
    skip_kernel_checks(monkeypatch)
    served = StandInRanks(TorchOptions(device="cuda", cuda_graphs=True))
    with pytest.raises(StartupError, match="because pipeline stages"):
        await assert_matches_transformers(served, *checkpoint("llama"), **SMALL, **PIPELINE)
