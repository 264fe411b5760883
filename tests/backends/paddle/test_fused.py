"""The fused operators, against stand-ins. None of this runs a CUDA kernel."""

import inspect
import re
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle import _C_ops
from paddle.nn import functional

from slotserve.backends.model import AttentionShape, RotaryShape
from slotserve.backends.model.reference import NumpyOps
from slotserve.backends.paddle.device import open_device
from slotserve.backends.paddle.gpu import flash, paged
from slotserve.backends.paddle.gpu.ops import FusedOps
from slotserve.backends.runtime.synthetic import synthetic_batch, trial_batch
from tests.support.attention import assert_attention_matches

from .kernels_stand_in import NAMES, Kernels
from .support import download, warnings_in

AMPERE, HOPPER, BLACKWELL = (8, 0), (9, 0), (10, 0)
PAGED = {("paged", "decode")}
REAL_KERNELS = {name: getattr(_C_ops, name) for name in NAMES}  # the CPU build has no code behind them


def flash_of(version, *kinds):
    return {(f"flash {version}", kind) for kind in kinds}


def fused_ops(precision="float16"):
    return FusedOps(open_device("gpu", 1), precision, flash=True)


def served(gpu, variant, head_size=64):
    """Which operators take which kinds of sequence, in steps that are held to NumPy's attention."""
    ops = fused_ops()
    ops.attention = _clearing(gpu, ops.attention)
    assert_attention_matches(ops, ops.weight, download, variant, head_size=head_size, tolerance=0.01)
    return set(gpu.kernels.calls)


def _clearing(gpu, create):
    def created(shape):
        attention = create(shape)
        gpu.kernels.calls.clear()  # of the checks
        return attention

    return created


@pytest.mark.parametrize("name", NAMES)
def test_a_stand_in_has_the_parameters_that_the_wheel_declares(name):
    headers = (Path(paddle.__file__).parent / "include/paddle/phi/api/include").glob("*api.h")
    (declared,) = re.findall(rf"PADDLE_API .* {name}\((.*)\);", "".join(header.read_text() for header in headers))
    parameters = re.findall(r"(\w+)(?: = [^,]+)?(?:,|$)", declared)
    expected = [parameter for parameter in parameters if parameter != "predefined_out"]
    assert list(inspect.signature(getattr(Kernels(None), name)).parameters) == expected


@pytest.mark.parametrize(
    ("capability", "variant", "head_size", "expected"),
    [
        (HOPPER, "plain", 64, PAGED | flash_of(3, "start", "continuation")),
        (HOPPER, "plain", 40, flash_of(3, "decode", "start", "continuation")),
        (HOPPER, "window", 64, flash_of(3, "decode", "start", "continuation")),
        (HOPPER, "encoder", 64, flash_of(3, "start")),
        (HOPPER, "sinks", 64, set()),
        (HOPPER, "learned sinks", 64, set()),
        (HOPPER, "shared", 64, flash_of(3, "decode", "start", "continuation")),
        (HOPPER, "plain", 12, set()),
        (AMPERE, "window", 64, flash_of(2, "decode")),
        (AMPERE, "encoder", 64, flash_of(2, "start")),
    ],
)
def test_each_shape_takes_the_operators_that_fit_it(gpu, caplog, capability, variant, head_size, expected):
    gpu.capability = capability
    assert served(gpu, variant, head_size) == expected
    assert warnings_in(caplog) == []


@pytest.mark.parametrize("capability", [AMPERE, BLACKWELL])
def test_a_mask_aligned_to_the_first_key_loses_only_continuations(gpu, caplog, capability):
    gpu.capability = capability
    assert served(gpu, "plain") == PAGED | flash_of(2, "start")
    (warning,) = warnings_in(caplog)
    assert "flash_attn_unpadded, for a prompt after cached context, failed its check" in warning


@pytest.mark.parametrize("working_elements", [flash.WORKING_ELEMENTS, 1000])
def test_a_mask_aligned_to_the_last_key_serves_everything(gpu, caplog, monkeypatch, working_elements):
    monkeypatch.setattr(flash, "WORKING_ELEMENTS", working_elements)
    gpu.capability = AMPERE
    gpu.kernels.alignment = "bottom-right"
    assert served(gpu, "plain", 40) == flash_of(2, "decode", "start", "continuation")
    assert warnings_in(caplog) == []


@pytest.mark.parametrize(
    ("missing", "expected", "warnings"),
    [
        (["block_multihead_attention_"], flash_of(3, "decode", "start", "continuation"), 1),
        (["flash_attn_v3_varlen"], PAGED | flash_of(2, "start"), 2),
        (NAMES, set(), 5),
    ],
)
def test_an_attention_operator_that_raises_gives_way_to_the_next(gpu, caplog, monkeypatch, missing, expected, warnings):
    for name in missing:
        monkeypatch.setattr(_C_ops, name, REAL_KERNELS[name])
    assert served(gpu, "plain") == expected
    assert "is not registered" in warnings_in(caplog)[0]
    assert len(warnings_in(caplog)) == warnings


def decode_one(ops, shape, blocks, position):
    """One token whose context is zeros, with a zero query: its result is its value, over the context's length."""
    attention = ops.attention(shape)
    attention.allocate(blocks)
    table = np.arange(blocks)[::-1][None]
    step = ops.prepare(synthetic_batch([(position, 1)], table, 1))
    queries, keys, values = (ops.weight(np.full((1, 32), value, np.float32)) for value in (0, 1, 1000))
    np.testing.assert_allclose(download(attention(queries, keys, values, step)), 1000 / (position + 1), rtol=0.01)


ONE_HEAD = AttentionShape(heads=1, kv_heads=1, head_size=32, scale=0.1, window=None, group=0)


@pytest.mark.parametrize("capability", [AMPERE, (8, 9), HOPPER, BLACKWELL, (12, 0)])
def test_a_context_beyond_shared_memory_is_not_paged(gpu, capability):
    gpu.capability = capability
    ops, longest = fused_ops(), paged.longest_context(capability)
    ops.attention = _clearing(gpu, ops.attention)
    for position, is_paged in [(0, False), (1, True), (longest - 1, True), (longest + 5000, False)]:
        decode_one(ops, ONE_HEAD, 2000, position)
        assert (set(gpu.kernels.calls) == PAGED) == is_paged


def test_a_cache_beyond_32_bit_offsets_is_not_paged(gpu, monkeypatch):
    gpu.kernels.largest_offset = 20 * 32 * 32
    monkeypatch.setattr(paged, "LARGEST_CACHE", gpu.kernels.largest_offset)
    ops = fused_ops()
    ops.attention = _clearing(gpu, ops.attention)
    for blocks, is_paged in [(20, True), (21, False)]:
        decode_one(ops, ONE_HEAD, blocks, 40)
        assert (set(gpu.kernels.calls) == PAGED) == is_paged


def layers_of(ops, upload, pairs=8):
    """What each kind of layer gives for the same inputs."""
    rng = np.random.default_rng(0)
    left, right = (upload(rng.standard_normal((7, 48), np.float32)) for _ in range(2))
    gain, bias = rng.standard_normal((2, 48), np.float32)
    angles = rng.uniform(0, 6, (50, pairs))
    table = np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32)
    step = ops.prepare(trial_batch([(44, 6), (0, 1)], ops.block_size))
    return [
        ops.norm(gain, 0.1)(left),
        ops.norm(gain[:16], 0.1)(left),
        ops.layer_norm(gain, bias, 0.1)(left),
        *ops.add_norm(gain, 0.1)(left, right),
        *ops.rotary(table, RotaryShape(2, 1, 16))(*ops.split(left, (32, 16)), step),
        *(ops.gate(activation, 24)(left) for activation in ("silu", "gelu_tanh")),
    ]


def assert_layers_match(precision="float16", tolerance=0.02, pairs=8):
    ops = fused_ops(precision)
    for ours, theirs in zip(layers_of(ops, ops.weight, pairs), layers_of(NumpyOps(32), np.array, pairs), strict=True):
        np.testing.assert_allclose(download(ours), theirs, atol=tolerance, rtol=0)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("float16", 0.02), ("bfloat16", 0.1)])
def test_layers(gpu, caplog, precision, tolerance):
    assert_layers_match(precision, tolerance)
    # Each is called on trial, and then once in earnest.
    assert [gpu.kernels.calls[name] > trials for name, trials in [("add_norm", 2), ("rotary", 1)]] == [True, True]
    assert warnings_in(caplog) == []


def test_a_rope_over_part_of_a_head_stays_portable(gpu, caplog):
    assert_layers_match(pairs=4)
    assert (gpu.kernels.calls["rotary"], warnings_in(caplog)) == (0, [])


@pytest.mark.parametrize(
    ("owner", "name", "warned"),
    [
        (_C_ops, "fused_rms_norm_quant", ["fused_rms_norm", "fused_rms_norm", "fused_rms_norm, with a residual,"]),
        (_C_ops, "fused_rotary_position_embedding", ["fused_rotary_position_embedding"]),
        (functional, "swiglu", ["swiglu"]),
    ],
)
def test_a_layer_with_wrong_results_falls_back(gpu, caplog, monkeypatch, owner, name, warned):
    right = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda first, *rest: right(first * -1.0, *rest))
    assert_layers_match()
    assert [warning.partition(" failed its check")[0] for warning in warnings_in(caplog)] == warned
