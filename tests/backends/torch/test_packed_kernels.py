"""The Triton kernels for packed weights, against `Quantized.dense`."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings

from slotserve.backends.checkpoint.quantized import Runs, Scales, integers
from slotserve.backends.runtime.synthetic import trial_batch
from tests.backends.checkpoint.test_quantized import matrices

from .helpers import download, triton_ops
from .kernel_cases import PRECISIONS
from .packed_cases import E8M0, FP8, LAYOUTS, assert_product_matches, random_matrix, triton_product

# Rows past the end of a matrix are computed from zeros, and never stored.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout(kernel_device, layout):
    """Rows end inside a chunk, a group and a tile."""
    matrix = random_matrix(layout, 35, 300)
    rows = triton_product(kernel_device, matrix, "float32").rows(torch.arange(35, device=kernel_device).flip(0))
    weights = replace(matrix, input_order=None).dense()
    np.testing.assert_allclose(download(rows), weights[::-1], atol=1e-6 * abs(weights).max(), rtol=0)
    assert_product_matches(kernel_device, matrix, PRECISIONS[-1], tokens=[3])


@settings(max_examples=25, deadline=None)
@given(example=matrices())
def test_any_groups_and_levels_of_scales(kernel_device, example):
    matrix = replace(example[0], table=integers(example[0].bits, 3))
    product = triton_product(kernel_device, matrix, "float32")
    rows = product.rows(torch.arange(matrix.shape[0], device=kernel_device))
    np.testing.assert_allclose(download(rows), matrix.dense(), rtol=1e-6, atol=1e-3)


@pytest.mark.parametrize("dtype", [FP8, E8M0])
def test_every_scale_of_one_byte(kernel_device, dtype):
    scales = np.arange(256, dtype=np.uint8).view(dtype)
    scales = scales[np.isfinite(scales.astype(np.float32))][:, None]
    matrix = random_matrix("gptq", len(scales), 2)
    matrix = replace(matrix, codes=np.full_like(matrix.codes, 0x79), scales=Scales(Runs(scales, 2)))
    rows = triton_product(kernel_device, matrix, "float32").rows(torch.arange(len(scales), device=kernel_device))
    np.testing.assert_array_equal(download(rows), matrix.dense())


@pytest.mark.parametrize("precision", PRECISIONS)
def test_every_tiling_and_widening_in_pieces(kernel_device, precision, monkeypatch):
    monkeypatch.setattr("slotserve.backends.torch.cuda.packed._WIDENED_AT_ONCE", 40 * 64)
    tokens = [1, 17, 130, 257] if precision != "float32" else [140, 257]
    assert_product_matches(kernel_device, random_matrix("act-order", 70, 64), precision, tokens, bias=True)


@pytest.mark.parametrize(("layout", "fp8"), [("q4_k", False), ("fp8 blocks", True)])
def test_split_inputs(kernel_device, layout, fp8):
    """Three splits share 13 chunks, and only one of them adds the bias."""
    assert_product_matches(kernel_device, random_matrix(layout, 9, 1600), "float16", [2], bias=True, fp8=fp8)


@pytest.mark.parametrize("layout", ["fp8 by rows", "fp8 blocks"])
def test_fp8_products(kernel_device, layout):
    assert_product_matches(kernel_device, random_matrix(layout, 20, 200), "float16", [1, 17, 65], fp8=True)


def test_activations_round_as_torch_does_and_nan_keeps_to_its_token(kernel_device):
    from slotserve.backends.torch.cuda.packed import _round_activations

    every = torch.arange(2**16).short().view(torch.float16)
    every = every[every.abs() < 256]
    inputs = torch.stack([every, every * 0, every.masked_fill(every == 1, torch.nan)])
    codes, scales = (each.cpu() for each in _round_activations(inputs.to(kernel_device)))
    assert torch.equal(codes[0].view(torch.uint8), every.to(torch.float8_e4m3fn).view(torch.uint8))
    assert scales[0] == 1
    assert not (codes[1].float() * scales[1]).any()
    assert scales[2].isnan()


@pytest.mark.parametrize(
    ("layout", "fp8_products", "precision"),
    [("fp8 blocks", True, "int8"), ("fp8 blocks", False, "float16"), ("mxfp8", True, "float16")],
)
def test_the_precision_says_whether_activations_are_rounded(kernel_device, layout, fp8_products, precision, warnings):
    ops = triton_ops(kernel_device, "float16")
    ops.packing.fp8_products = fp8_products
    ops.quantized_linear(random_matrix(layout, 8, 256))
    assert (ops.coarsest_precision, ops.widened_weights, warnings()) == (precision, 0, [])


@pytest.mark.parametrize(("packed_weights", "widened"), [(None, 8 * 32), (True, 0)])
def test_a_table_that_no_kernel_reads_falls_back(kernel_device, packed_weights, widened, warnings):
    ops = triton_ops(kernel_device)
    ops.packed_weights = packed_weights
    matrix = replace(random_matrix("iq4", 8, 32), table=np.linspace(0, 1, 16, dtype=np.float32))
    product = ops.quantized_linear(matrix)
    np.testing.assert_allclose(download(product(torch.eye(32, device=kernel_device))).T, matrix.dense(), atol=1e-6)
    assert ops.widened_weights == widened
    assert [text.split(" failed")[0] for text in warnings()] == ["Triton 4-bit product"]


def test_a_wrong_fp8_product_gives_way_to_decoded_weights(kernel_device, monkeypatch, warnings):
    from slotserve.backends.torch.cuda import packed

    round_activations = packed._round_activations
    monkeypatch.setattr(packed, "_round_activations", lambda inputs: round_activations(inputs * 1.1))
    ops = triton_ops(kernel_device, "float16")
    ops.packing.fp8_products = True
    ops.quantized_linear(random_matrix("fp8 by rows", 8, 32))
    assert (ops.coarsest_precision, ops.widened_weights) == ("float16", 0)
    assert [text.split(" failed")[0] for text in warnings()] == ["Triton FP8 product"]


def test_an_embedding_and_its_tied_head_stay_packed(kernel_device, warnings):
    ops, matrix = triton_ops(kernel_device), random_matrix("q6_k", 20, 32)
    embedding, batch = (
        ops.quantized_embedding(matrix, 2),
        replace(trial_batch([(0, 3)], 16), tokens=np.int32([19, 0, 7])),
    )
    rows, weights = embedding(ops.prepare(batch)), matrix.dense()
    np.testing.assert_allclose(download(rows), 2 * weights[batch.tokens], rtol=1e-6)
    np.testing.assert_allclose(download(embedding.as_head()(rows)), download(rows) @ weights.T, atol=1e-5)
    assert (ops.widened_weights, warnings()) == (0, [])
