"""Every tensor type, against the `gguf` package's own decoding."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from slotserve.backends import CheckpointError
from slotserve.backends.checkpoint import open_weights
from slotserve.backends.checkpoint.gguf.blocks import OTHER_TYPES, TYPES
from slotserve.backends.checkpoint.quantized import Quantized
from tests.support.gguf_files import converted, quantized, write

NAMES = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4 F32 F16 BF16".split()
TABLE = "model.embed_tokens.weight"


@pytest.fixture
def file_with(plain_model, tmp_path):
    metadata, _ = converted(plain_model)
    return lambda tensor: write(tmp_path / "model.gguf", metadata, {"token_embd.weight": tensor})


@pytest.mark.parametrize("name", NAMES)
def test_weights_are_exactly_the_oracles_whole_and_in_parts(file_with, name):
    rng = np.random.default_rng(0)
    shape = (401, 768)  # more than is reordered at once
    data, kind = quantized(rng.normal(size=shape).astype(np.float32), Type[name], rng)
    expected = gguf.dequantize(data, kind)
    with open_weights(file_with((data, kind))) as weights:
        for part in [(), (slice(3, 10),), (slice(0, 401), slice(256, 768)), (slice(7, 9), slice(96, 352))]:
            np.testing.assert_array_equal(weights.read(TABLE, *shape, part=part).astype(np.float32), expected[part])
        stored = weights.matrix(TABLE, *shape)
    assert isinstance(stored, Quantized) == (name not in ("F32", "F16", "BF16"))
    assert stored.nbytes <= data.nbytes * (2 if name in ("Q2_K", "Q3_K") else 1.03)


def test_a_cut_inside_a_group_is_refused(file_with):
    file = file_with(quantized(np.ones((4, 64), np.float32), Type.Q8_0, None))
    with open_weights(file) as weights, pytest.raises(CheckpointError, match=r"token_embd\.weight cannot be split"):
        weights.matrix(TABLE, 4, 64, part=(slice(0, 4), slice(0, 48)))


@pytest.mark.parametrize("name", ["IQ1_S", "IQ2_XXS", "IQ3_S", "TQ2_0"])
def test_other_types_are_refused_by_name(file_with, name):
    file = file_with((np.zeros((2, gguf.GGML_QUANT_SIZES[Type[name]][1]), np.uint8), Type[name]))
    with pytest.raises(CheckpointError, match=f"token_embd.weight is {name}; supported: F32"), open_weights(file):
        pass


def test_the_numbers_and_sizes_are_ggmls():
    assert sorted(kind.name for kind in TYPES.values()) == sorted(NAMES)
    for number, kind in TYPES.items():
        assert (kind.name, (kind.length, kind.block.itemsize)) == (Type(number).name, gguf.GGML_QUANT_SIZES[number])
    assert all(OTHER_TYPES.get(kind, kind.name) == kind.name for kind in Type)
