"""The form that quantized weights take in memory, and the configs that are refused before any weights are read."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slotserve.backends import StartupError
from slotserve.backends.checkpoint.quantized import Joined, Quantized, Runs, Scales, dense, join, take_rows
from slotserve.backends.checkpoint.quantized.form import SplitGroupError
from slotserve.backends.model.families import read_architecture


@st.composite
def matrices(draw, inputs=None):
    """With its weights, worked out one by one."""
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    outputs, inputs = draw(st.integers(1, 5)), inputs or draw(st.integers(1, 70))
    bits, size = draw(st.sampled_from([4, 5, 6, 8])), draw(st.sampled_from([3, 8, 16]))

    def runs(length):
        values = rng.integers(1, 9, (outputs, -(-inputs // length)), np.int8)
        return Runs(values, length), values[:, np.arange(inputs) // length].astype(np.float32)

    def scales():
        (fine, by_fine), (coarse, by_coarse) = runs(size), runs(size * draw(st.sampled_from([1, 4, 100])))
        kinds = [(Scales(fine), by_fine), (Scales(fine, coarse), by_fine * by_coarse)]
        return draw(st.sampled_from([*kinds, (Scales(fine, coarse, divide=True), by_fine / by_coarse)]))

    table = np.random.default_rng(bits).standard_normal(2**bits, np.float32)
    codes = rng.integers(2**bits, size=(outputs, inputs), dtype=np.uint8)
    scale, by_scale = scales()
    zeros, by_zero = runs(size) if draw(st.booleans()) else (None, 0)
    offsets, by_offset = scales() if draw(st.booleans()) else (None, 0)
    matrix = Quantized.from_codes(codes, table, scale, zeros=zeros, offsets=offsets)
    return matrix, (table[codes] - by_zero) * by_scale + by_offset


@given(matrices(), st.data())
def test_columns_are_cut_exactly_or_refused(example, data):
    matrix, weights = example
    np.testing.assert_array_equal(matrix.dense(), weights)
    edges = [*range(0, matrix.inputs, matrix.group_size), matrix.inputs]
    allowed = edges if len(edges) > 2 else range(matrix.inputs + 1)
    start, stop = sorted(data.draw(st.sets(st.sampled_from(allowed), min_size=2, max_size=2)))
    np.testing.assert_array_equal(matrix.columns(start, stop).dense(), weights[:, start:stop])
    if len(edges) > 2:
        with pytest.raises(SplitGroupError):
            matrix.columns(1, matrix.inputs)


@given(st.lists(matrices(37), min_size=1, max_size=3), st.randoms())
def test_rows_of_any_formats_are_joined_and_reordered_without_widening(examples, random):
    pieces = [examples[0][0], *(matrix for matrix, _ in examples), examples[0][1]]
    weights = np.concatenate([examples[0][1], *(weights for _, weights in examples), examples[0][1]])
    joined = join(pieces)
    assert isinstance(joined, Joined)
    assert len(joined.parts) < len(pieces)
    assert joined.nbytes == sum(piece.nbytes for piece in pieces)
    order = np.array(random.sample(range(len(weights)), len(weights)))
    np.testing.assert_array_equal(dense(take_rows(joined, order)), weights[order])


def compressed(stored_as="pack-quantized", **weights):
    return {"quant_method": "compressed-tensors", "format": stored_as, "config_groups": {"g": {"weights": weights}}}


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({}, "quantization_config.quant_method is missing"),
        ({"quant_method": "bitsandbytes"}, "quant_method is 'bitsandbytes'; supported: fp8"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt is 'e5m2'"),
        ({"quant_method": "fp8", "weight_block_size": [128, 0]}, "weight_block_size must be positive"),
        ({"quant_method": "awq", "version": "gemv"}, "version is 'gemv'"),
        ({"quant_method": "awq", "group_size": 0}, "group_size must be positive"),
        ({"quant_method": "gptq", "bits": 3}, "bits is 3"),
        ({"quant_method": "gptq", "bits": [4]}, "bits is [4]"),
        ({"quant_method": "gptq", "dynamic": {"+:.*": {"bits": 2}}}, "bits is 2"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        ({"quant_algo": "W4A16_AWQ"}, "quant_algo is 'W4A16_AWQ'"),
        (compressed(num_bits=3), "config_groups.g.weights.num_bits is 3"),
        (compressed("marlin-24"), "format is 'marlin-24'"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "transform_config is set"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config.format is 'sparse-24"),
    ],
)
def test_what_cannot_be_honoured_is_refused_from_the_config(plain_model, tmp_path, settings, said):
    config = json.loads((plain_model / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({**config, "quantization_config": settings}))
    with pytest.raises(StartupError) as caught:
        read_architecture(tmp_path)
    assert said in str(caught.value)
