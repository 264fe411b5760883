"""Rounding into the shared form, for `--quantization`."""

import gguf
import ml_dtypes
import numpy as np
import pytest

from slotserve.backends.checkpoint.quantized.rounding import round_to_int4, round_to_int8


@pytest.fixture
def weight(monkeypatch):
    monkeypatch.setattr("slotserve.backends.checkpoint.quantized.rounding._ROUNDED_AT_ONCE", 500)
    values = np.random.default_rng(0).standard_normal((13, 96)).astype(ml_dtypes.bfloat16)
    values[3] = 0
    return values


@pytest.mark.parametrize("inputs", [96, 75, 1])
def test_each_weight_is_within_a_step_however_the_inputs_are_cut(weight, inputs):
    part = weight[:, -inputs:]
    largest = np.abs(weight.astype(np.float32)).max(1, keepdims=True)
    assert (np.abs(round_to_int8(part).dense() - part) <= largest / 253.9).all()
    assert (np.abs(round_to_int4(part, 32).dense() - part) <= largest / 7.99).all()


def test_int4_is_as_close_as_q4_0(weight):
    plain, kind = weight.astype(np.float32), gguf.GGMLQuantizationType.Q4_0
    theirs, ours = gguf.dequantize(gguf.quantize(plain, kind), kind), round_to_int4(weight, 32)
    np.testing.assert_allclose(np.abs(ours.dense() - plain), np.abs(theirs - plain), atol=1e-6)
    assert ours.nbytes == weight.size * 4.5 / 8


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_weight_that_is_no_number_is_not_hidden(weight, value):
    weight[5, 7] = value
    with np.errstate(invalid="ignore"):
        for matrix in (round_to_int8(weight), round_to_int4(weight, 32)):
            assert np.flatnonzero(~np.isfinite(matrix.dense()).all(1)).tolist() == [5]
