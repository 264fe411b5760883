"""Matrices that stay packed, against the same ones widened at load."""

import numpy as np
import torch
from hypothesis import given, settings

from slotserve.backends.torch import packed
from tests.backends.checkpoint.test_quantized import matrices


@settings(max_examples=40)
@given(matrices())
def test_the_weights_are_those_of_the_reference(example):
    matrix, weights = example
    product = packed.PackedProduct(packed.PackedMatrix.upload(matrix, torch.device("cpu")), None, torch.float32)
    np.testing.assert_array_equal(product(torch.eye(matrix.inputs)).T, weights)
