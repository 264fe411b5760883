"""The Triton convolution and scans, and graphs of the models that have them."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from slotserve.backends.model.recurrence import ScanShape
from slotserve.backends.runtime.recurrence import PortableScan
from slotserve.backends.runtime.runner import Runner
from slotserve.backends.runtime.selfcheck import SelfCheck
from slotserve.backends.runtime.synthetic import synthetic_batch, trial_batch
from slotserve.backends.torch.cuda.buckets import Bucket, Buckets
from slotserve.backends.torch.cuda.buffers import StepBuffers
from slotserve.backends.torch.cuda.chunks import CHUNK, ChunkTable
from slotserve.backends.torch.cuda.graphs import GraphRunner
from slotserve.backends.torch.ops import TorchOps
from slotserve.backends.torch.recurrence import TorchFramework
from slotserve.backends.torch.runner import AcceleratorRunner
from tests.support.agreement import assert_matches_transformers
from tests.support.checkpoints import FAMILIES, save_tiny
from tests.support.recurrences import KINDS, assert_recurrence_matches, eagerly, make_case

from .helpers import backend, download, load_decoder, triton_ops
from .stand_in import HAS_GPU, skip_kernel_checks

SMALL = ScanShape(key_heads=1, heads=2, key_size=20, value_size=5)
TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 2e-2}  # on a GPU, the last two multiply in TF32
SMALL_QWEN = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_key_value_heads": 1,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
}


def assert_matches(device, monkeypatch, kind, precision="float32", **sizes):
    monkeypatch.setattr(SelfCheck, "agree", lambda *args: True)
    ops = triton_ops(device, precision)
    assert_recurrence_matches(ops, eagerly(ops, download), kind, tolerance=TOLERANCES[precision], **sizes)


@pytest.mark.parametrize("kind", KINDS)
def test_the_kernels_match_numpy(kernel_device, monkeypatch, kind):
    shape = SMALL._replace(heads=3) if "scan" in kind else SMALL  # with three heads, time steps have an upper limit
    assert_matches(kernel_device, monkeypatch, kind, shape=shape, channels=133)


@pytest.mark.skipif(not HAS_GPU, reason="needs an NVIDIA GPU")
@pytest.mark.parametrize("precision", ["bfloat16", "float32"])
@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        pytest.param("convolution", None, id="Qwen3.5's convolution"),
        pytest.param("delta rule", ScanShape(16, 32, 128, 128), id="Qwen3.5"),
        pytest.param("delta rule on one token repeated", ScanShape(16, 32, 128, 128), id="Qwen3.5 on one token"),
        pytest.param("selective scan", ScanShape(8, 128, 128, 64), id="Nemotron-H"),
        pytest.param("selective scan", ScanShape(8, 16, 256, 80), id="the largest states"),
    ],
)
def test_real_sizes(kernel_device, monkeypatch, kind, shape, precision):
    assert_matches(kernel_device, monkeypatch, kind, precision, shape=shape or SMALL, channels=8192)


@pytest.mark.parametrize(
    ("kind", "shape"),
    [("convolution", SMALL), ("delta rule", ScanShape(2, 4, 3, 5)), ("selective scan", ScanShape(1, 1, 130, 19))],
)
def test_the_check_at_load_passes_in_16_bits(kernel_device, warnings, kind, shape):
    ops = triton_ops(kernel_device, "float16")
    made = ops.recurrence(make_case(kind, shape)[0])
    assert (type(made).__name__[:6], ops.graph_obstacle, warnings()) == ("Triton", None, [])


def test_a_kernel_that_loses_its_state_falls_back(kernel_device, monkeypatch, warnings):
    from slotserve.backends.torch.cuda.recurrence import TritonScan

    scan = TritonScan.__call__
    monkeypatch.setattr(TritonScan, "__call__", lambda self, *args: (scan(self, *args), self.states[3].zero_())[0])
    ops = triton_ops(kernel_device)
    layers = [ops.recurrence(make_case("delta rule", SMALL._replace(heads=1))[0]) for _ in range(2)]
    (warning,) = warnings()
    assert "Triton DeltaRule failed its check" in warning
    assert all(isinstance(layer, PortableScan) for layer in layers)
    assert "recurrences" in ops.graph_obstacle


def test_more_prompts_than_programs(kernel_device, monkeypatch):
    monkeypatch.setattr(SelfCheck, "agree", lambda *args: True)
    spec, widths, inputs = make_case("selective scan", SMALL._replace(heads=1))
    batch, fused = synthetic_batch([(0, 2)] * 10, np.zeros((10, 1)), 1), inputs(20)
    results = []
    for ops in (triton_ops(kernel_device), TorchOps(kernel_device, "float32")):
        (scan := ops.recurrence(spec)).allocate(11)
        results.append([eagerly(ops, download)(scan, batch, fused, widths), download(scan.states[1:])])
    for pair in zip(*results, strict=True):
        np.testing.assert_allclose(*pair, atol=1e-4)


@given(counts=st.lists(st.integers(1, 3) | st.integers(1, 100), min_size=1, max_size=20))
def test_any_batch_fits_its_buckets_table_and_padding_has_no_state(counts):
    batch = synthetic_batch([(1, count) for count in counts], np.zeros((len(counts), 1)), 1)
    bucket = Buckets(2048, 20).holding(batch)
    singles, firsts, chunks = ChunkTable.parted(bucket.chunks(batch), bucket.chunk_counts)
    rows = [
        (first + token, source, target)
        for first, count, source, target, offset in [*singles.tolist(), *chunks.tolist()]
        for token in range(offset, min(offset + CHUNK, count))
    ]
    states = [*(batch.token_sequences + 1).tolist(), *[0] * (bucket.tokens - sum(counts))]
    assert sorted(rows) == [(token, state, state) for token, state in enumerate(states)]
    assert [row for row in firsts.tolist() if row[1]] == [row for row in chunks.tolist() if row[1] and not row[4]]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    save_tiny(folder := tmp_path_factory.mktemp("qwen"), "qwen3_5_text", **FAMILIES["qwen3_5_text"] | SMALL_QWEN)
    return folder


def graph_runner(folder, device, monkeypatch, *plan):
    skip_kernel_checks(monkeypatch)
    runner = GraphRunner(load_decoder(folder, triton_ops(device, processors=1), 48), 8, 4)
    runner._plan = {"graphs": list(plan)}
    runner.allocate([10, 6])
    return runner


def test_replays_equal_portable_steps_and_touch_no_other_state(qwen, kernel_device, cuda, monkeypatch, warnings):
    mixed, decoding = Bucket(8, 4), Bucket(4, 4, only_decodes=True)
    runner = graph_runner(qwen, kernel_device, monkeypatch, mixed, decoding)
    assert (list(runner.graphs), warnings()) == ([mixed, decoding], [])
    twin = Runner(load_decoder(qwen, TorchOps(kernel_device, "float32"), 48), 8, 4)
    twin.allocate([10, 6])
    tables = [[layer.states for _, layer in each.model.recurrences] for each in (runner, twin)]
    for ours, theirs in zip(*tables, strict=True):
        ours[1:].normal_()
        theirs.copy_(ours)
    runner.pass_of({})(trial_batch([(0, 1)] * 3, 16))  # its graph is tried while the states are in use
    twin.forward(trial_batch([(0, 1)] * 3, 16))
    monkeypatch.setattr(runner.model, "forward", None)
    for chunks, sources, targets in [
        ([(0, 3), (0, 1), (0, 2)], [5, 2, 5], [1, 2, 3]),
        ([(3, 1), (1, 1), (2, 1)], [1, 2, 3], [1, 4, 3]),
    ]:
        states = {"state_sources": np.array(sources, np.int32), "state_targets": np.array(targets, np.int32)}
        batch = trial_batch(chunks, 16)
        batch = replace(batch, tokens=batch.positions + 5, **states)
        torch.testing.assert_close(runner.forward(batch), twin.forward(batch), atol=1e-4, rtol=1e-5)
        torch.testing.assert_close(*tables, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("column", [2, 3], ids=["sources", "targets"])
def test_a_graph_with_stale_states_fails_its_check(qwen, kernel_device, cuda, monkeypatch, warnings, column):
    """Its tables are those that a sound graph's check has left, as memory that is used again may be."""
    bucket = Bucket(1, 1, only_decodes=True)
    sound = graph_runner(qwen, kernel_device, monkeypatch, bucket)
    tables = (layer.states for _, layer in sound.model.recurrences)
    monkeypatch.setattr(TorchFramework, "state_table", lambda *args: next(tables))
    fill = StepBuffers.fill
    monkeypatch.setattr(StepBuffers, "fill", lambda self, *args: (fill(self, *args), self.chunks[:, column].zero_()))
    assert not graph_runner(qwen, kernel_device, monkeypatch, bucket).graphs
    assert "is off by" in warnings()[0]


async def test_a_served_mamba_runs_no_step_eagerly(tmp_path, cuda, monkeypatch, warnings):
    skip_kernel_checks(monkeypatch)
    monkeypatch.setattr(AcceleratorRunner, "forward", None)
    layers = {"num_hidden_layers": 2, "layers_block_type": ["linear_attention", "full_attention"]}
    heads = {"n_groups": 1, "mamba_num_heads": 1, "num_key_value_heads": 1}
    oracle = save_tiny(tmp_path, "nemotron_h", **FAMILIES["nemotron_h"] | layers | heads)
    config = {"dtype": "float32", "max_num_batched_tokens": 2, "max_model_len": 48, "kv_cache_tokens": 160}
    await assert_matches_transformers(backend("cuda"), tmp_path, oracle, lengths=(5, 2), **config)
    assert [warning for warning in warnings() if "reference PyTorch" not in warning] == []
