"""The router's and the experts' options on NumPy and in C. Each framework's folder has the same cases."""

import numpy as np
import pytest

from slotserve.backends.checkpoint.quantized.rounding import round_to_int8
from slotserve.backends.cpu.library import Library, built_levels
from slotserve.backends.cpu.ops import KernelOps
from slotserve.backends.cpu.panels import Format, Packer
from slotserve.backends.model import QuantizedExperts
from slotserve.backends.model.reference import NumpyOps
from tests.support.mixtures import CASES, Mixture

pytestmark = pytest.mark.parametrize(("router", "mlp"), CASES)


def run_in_c(level, mixture, packed=None):
    library = Library(level, 2)
    ops = KernelOps(library, Packer(library, None), Format.FLOAT32, "float32")
    layer = mixture.build(ops, packed and ops.quantized_experts(packed, mixture.activation))
    with ops.recording(layer, 16) as program:
        rows = np.array([len(mixture.hidden)])
        inputs = [program.matrix(rows, values.shape[1]) for values in (mixture.hidden, mixture.logits)]
        result = layer(*inputs)
    inputs[0].values()[:], inputs[1].values()[:] = mixture.hidden, mixture.logits
    program.run()
    return result.values().copy()


def test_plain_experts(router, mlp):
    mixture = Mixture(router, mlp, held=range(2, 11))
    mixture.assert_eager(NumpyOps())
    for level in built_levels():
        mixture.assert_result(run_in_c(level, mixture))


def test_quantized_experts(router, mlp):
    mixture, ops = Mixture(router, mlp), NumpyOps()
    plain = mixture.weights
    packed = QuantizedExperts(*([round_to_int8(each) for each in stack] for stack in plain[:2]), *plain[2:])
    mixture.weights = ops.widen_experts(packed)._replace(biases=plain.biases)
    for build in (ops.quantized_experts, ops.packed_experts):
        mixture.assert_eager(ops, build(packed, mixture.activation))
    mixture.assert_result(run_in_c(built_levels()[0], mixture, packed), 0.1)  # it rounds the inputs to 8 bits
