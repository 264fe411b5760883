"""Random matrices in the layouts that the formats' readers give, with which outputs are of the order of 1."""

import ml_dtypes
import numpy as np
import pytest
import torch

from slotserve.backends.checkpoint.quantized import E2M1, E4M3, Quantized, Runs, Scales, integers, join
from slotserve.backends.model import Choices, QuantizedExperts
from slotserve.backends.model.reference import NumpyOps
from slotserve.backends.torch.packed import PackedMatrix, PackedProduct

from .helpers import download
from .kernel_cases import TOLERANCES, random_choices

ROW = 2**20
FP8, E8M0 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu
CURVED = np.rint(np.sinh(np.linspace(-3, 3, 16, dtype=np.float32)) * 12)

# The table, the groups' size, the dtype of their scales, and what else there is.
LAYOUTS = {
    "gptq": (integers(4, 8), 128, np.float16, {}),
    "awq": (integers(4), 64, ml_dtypes.bfloat16, {"zeros": np.uint8}),
    "act-order": (integers(4), 32, np.float16, {"zeros": np.uint8, "shuffled": True}),
    "int8 by rows": (integers(8, None), ROW, np.float32, {"zeros": np.int8}),
    "fp8 by rows": (E4M3, ROW, np.float32, {}),
    "fp8 blocks": (E4M3, 128, np.float32, {}),
    "mxfp8": (E4M3, 32, E8M0, {}),
    "mxfp4": (E2M1, 32, E8M0, {}),
    "nvfp4": (E2M1, 16, FP8, {"coarse": (ROW, np.float32), "divide": True}),
    "q4_k": (integers(4), 32, np.uint8, {"coarse": (256, np.float16), "offsets": True}),
    "q5_1": (integers(5), 32, np.float16, {"offsets": True}),
    "q6_k": (integers(6, 32), 16, np.int8, {"coarse": (256, np.float16)}),
    "iq4": (CURVED, 32, np.float16, {}),
}


def random_matrix(layout, outputs, inputs, seed=0):
    table, size, dtype, extras = LAYOUTS[layout]
    rng = np.random.default_rng(seed)
    finite = np.flatnonzero(np.isfinite(table)).astype(np.uint8)
    unit = 1 / (table[finite].std() * inputs**0.5)

    def runs(length, dtype, low, high):
        return Runs(rng.uniform(low, high, (outputs, -(-inputs // length))).astype(dtype), min(length, inputs))

    def scales(unit):
        if "coarse" not in extras:
            return Scales(runs(size, dtype, *sorted([unit / 4, unit])))
        coarse = 60 / unit if extras.get("divide") else unit / 60
        return Scales(runs(size, dtype, 1, 60), runs(*extras["coarse"], coarse, 1.5 * coarse), "divide" in extras)

    return Quantized.from_codes(
        finite[rng.integers(len(finite), size=(outputs, inputs), dtype=np.uint8)],
        table,
        scales(unit),
        zeros=runs(size, extras["zeros"], 4, 12) if "zeros" in extras else None,
        offsets=scales(-unit * table.mean() if dtype == np.float16 else unit) if "offsets" in extras else None,
        input_order=rng.permutation(inputs).astype(np.int32) if "shuffled" in extras else None,
    )


def triton_product(device, matrix, precision, bias=None, fp8=False):
    from slotserve.backends.torch.cuda.packed import Coding, TritonProduct

    if fp8 and device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        pytest.skip("this GPU has no FP8 products")
    portable = PackedProduct(PackedMatrix.upload(matrix, device), bias, getattr(torch, precision), fp8)
    return TritonProduct(*portable, Coding.of(matrix.table), processors=132)


def rounded_to_fp8(tensor):
    scales = 2 ** (tensor.abs().amax(1, keepdim=True).log2().floor() - 7)
    return (tensor / scales).to(torch.float8_e4m3fn).float() * scales


def assert_product_matches(device, matrix, precision, tokens, bias=False, fp8=False):
    """Against the dense weights in float32, and against itself bit for bit."""
    generator, dtype = torch.Generator().manual_seed(0), getattr(torch, precision)
    weights = torch.from_numpy(matrix.dense()).to(device)
    offset = torch.randn(len(weights), generator=generator).to(device, dtype) if bias else None
    product = triton_product(device, matrix, precision, offset, fp8)
    for count in tokens:
        inputs = torch.randn(count, matrix.inputs, generator=generator).to(device, dtype)
        expected = (rounded_to_fp8(inputs.float()) if fp8 else inputs.float()) @ weights.T + (offset if bias else 0)
        result = product(inputs)
        torch.testing.assert_close(result.float(), expected, atol=TOLERANCES[precision], rtol=0)
        assert device.type == "cpu" or torch.equal(product(inputs), result)


def random_experts(layouts, held, hidden_size, inner_size, biased=False):
    """`layouts` are those of the gate, the up projection and the down projection."""
    gate, up, down = layouts
    gate_ups = [
        join([random_matrix(layout, inner_size, hidden_size, seed) for layout, seed in ((gate, i), (up, i + 999))])
        for i in held
    ]
    rng = np.random.default_rng(0)
    biases = [rng.standard_normal((len(held), size), np.float32) for size in (2 * inner_size, hidden_size) if biased]
    downs = [random_matrix(down, hidden_size, inner_size, seed) for seed in held]
    return QuantizedExperts(gate_ups, downs, held, tuple(biases))


def assert_experts_match(ops, weights, activation, experts, per_token, tokens, tolerance):
    """Against the reference ops on the dense weights. `tolerance` is a share of the largest output."""
    ours, theirs = (each.quantized_experts(weights, activation) for each in (ops, NumpyOps()))
    assert (ops.widened_weights, ops.graph_obstacle) == (0, None)
    for count in tokens:
        rng = np.random.default_rng(count)
        hidden = rng.standard_normal((count, weights.down[0].shape[0]), np.float32)
        choices = Choices(random_choices(count, experts, per_token), rng.random((count, per_token), np.float32))
        result, expected = ours(ops.weight(hidden), Choices(*map(ops.constant, choices))), theirs(hidden, choices)
        np.testing.assert_allclose(download(result), expected, atol=tolerance * abs(expected).max(), rtol=0)
