"""The fused delta rule, and graphs of models with recurrent layers."""

import numpy as np
import pytest

from slotserve.backends.ascend import AscendOptions
from slotserve.backends.ascend.ops import AscendOps
from slotserve.backends.ascend.recurrence import DECODING_OPERATOR, PROMPT_OPERATOR
from slotserve.backends.ascend.vendor import open_npu
from slotserve.backends.model.recurrence import ScanShape
from slotserve.backends.runtime.synthetic import trial_batch
from tests.support.agreement import assert_matches_transformers
from tests.support.checkpoints import save_tiny, settings_for
from tests.support.contract import assert_contract
from tests.support.recurrences import assert_recurrence_matches, eagerly, make_case

from .test_chips import Watched
from .test_faults import raising
from .test_graphs import SMALL, with_frozen

BOTH = {DECODING_OPERATOR, PROMPT_OPERATOR}


def operators_that_serve(npu, precision="bfloat16", kind="delta rule", options=None, **sizes):
    """Also holds the results to NumPy's. The operators round their inputs, their states and their outputs."""
    ops = AscendOps(open_npu(0), precision, 64, AscendOptions(sampler="host", **options or {}))
    ops.recurrence(make_case(kind, **sizes)[0])  # runs the checks
    npu.calls.clear()
    assert_recurrence_matches(ops, eagerly(ops, lambda tensor: tensor.float().numpy()), kind, tolerance=1e-2, **sizes)
    return set(npu.calls)


def test_the_operators_match_numpy(npu, fallbacks):
    assert (operators_that_serve(npu), fallbacks()) == (BOTH, [])


@pytest.mark.parametrize(
    ("chip", "settings", "expected"),
    [
        ("A3", {"shape": ScanShape(1, 2, 130, 8)}, {DECODING_OPERATOR}),
        ("A2", {"shape": ScanShape(1, 1, 8, 520)}, set()),
        ("A2", {"precision": "float16"}, set()),
        ("310P", {"precision": "float16"}, set()),
        ("A2", {"options": {"fused": False}}, set()),
        ("A2", {"options": {"float32_states": True}}, set()),
        ("A2", {"kind": "selective scan"}, set()),
    ],
)
def test_no_operator_is_tried_on_what_it_does_not_take(npu, settings, expected, fallbacks):
    assert (operators_that_serve(npu, **settings), fallbacks()) == (expected, [])


def overflowing(kernel):
    """As a chunked form does, if it divides one product of decays by another."""

    def run(*args, g, **options):
        outputs, states = kernel(*args, g=g, **options)
        decays = g.cumsum(0).exp()
        return outputs * (decays / decays)[..., None].bfloat16(), states

    return run


@pytest.mark.parametrize(
    ("name", "spoil", "expected"),
    [
        (PROMPT_OPERATOR, overflowing, {DECODING_OPERATOR}),
        (PROMPT_OPERATOR, lambda _: raising(RuntimeError("not in libopapi.so")), {DECODING_OPERATOR}),
        (DECODING_OPERATOR, lambda kernel: lambda *args, **named: kernel(*args[:3], args[3].clone(), **named), set()),
    ],
)
def test_each_operator_falls_back(npu, name, spoil, expected, fallbacks):
    npu.kernels[name] = spoil(npu.kernels[name])
    assert operators_that_serve(npu) == expected
    (warning,) = fallbacks()
    assert warning.startswith(f"{name} failed its check")


def test_bfloat16_states_drift_little_in_long_decoding(npu):
    spec, widths, inputs = make_case("delta rule", ScanShape(1, 6, 128, 128))
    tokens, results = inputs(600), []
    for float32_states in (True, False):
        ops = AscendOps(open_npu(0), "bfloat16", 64, AscendOptions(sampler="host", float32_states=float32_states))
        (scan := ops.recurrence(spec)).allocate(2)
        run = eagerly(ops, lambda tensor: tensor.float().numpy())
        outputs = [run(scan, trial_batch([(at, 1)], 128), tokens[at : at + 1], widths) for at in range(len(tokens))]
        results.append(np.concatenate(outputs[-100:]).reshape(100, 6, -1))
    exact, rounded = results
    errors = np.linalg.norm(rounded - exact, axis=(0, 2)) / np.linalg.norm(exact, axis=(0, 2))
    assert errors.max() < 0.025  # the slowest head is off by 1.8%, and the fastest by 0.4%


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3_5")
    return folder, save_tiny(folder, "qwen3_5_text", dtype="bfloat16", **settings_for("qwen3_5_text", "npu"))


async def test_the_contract_with_both_operators_and_graphs(npu, qwen, fallbacks):
    await assert_contract(backend := Watched(npu), qwen[0], dtype="bfloat16", max_num_seqs=8)
    assert (set(npu.calls) >= BOTH, backend.replays > 0, fallbacks()) == (True, True, [])


@pytest.mark.parametrize(("chip", "family"), [("A2", "nemotron_h"), ("310P", "qwen3_5_text")])
async def test_padded_replays_of_the_portable_recurrences(npu, tmp_path, family, fallbacks):
    oracle = save_tiny(tmp_path, family, dtype="float16", **settings_for(family, "npu"))
    backend = Watched(npu)
    await assert_matches_transformers(backend, tmp_path, oracle, tolerance=0.1, lengths=(122, 9, 3), dtype="float16")
    assert (backend.replays >= 10, fallbacks()) == (True, [])


@pytest.mark.parametrize("name", ["sources", "targets"])
async def test_a_graph_with_frozen_states_fails_its_check(npu, qwen, name, fallbacks, monkeypatch):
    with_frozen(name)(npu, monkeypatch)
    backend = Watched(npu)
    await assert_matches_transformers(backend, *qwen, tolerance=0.1, lengths=(5,), dtype="float16", **SMALL)
    (warning,) = fallbacks()
    assert ("is off by" in warning, backend.replays) == (True, 0)
