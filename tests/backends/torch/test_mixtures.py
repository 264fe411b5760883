import pytest
import torch

from slotserve.backends.torch.ops import TorchOps
from tests.support.mixtures import CASES, Mixture

from .helpers import triton_ops


@pytest.mark.parametrize(("router", "mlp"), CASES)
def test_every_option_of_the_router_and_the_experts(kernel_device, router, mlp, warnings):
    mixture = Mixture(router, mlp, held=range(3, 7), tokens=6)
    mixture.assert_eager(TorchOps(torch.device("cpu"), "float32"))
    mixture.assert_eager(triton_ops(kernel_device))
    assert warnings() == []


def test_a_routers_logits_can_be_finer_than_the_models_dtype():
    mixture, ops = Mixture(*CASES[0]), TorchOps(torch.device("cpu"), "float16")
    matrix = mixture.weights.gate_up[0] * 1.0001
    logits = ops.float32_linear(matrix, matrix[:, 0])(ops.weight(mixture.hidden))
    torch.testing.assert_close(logits, torch.tensor(mixture.hidden @ matrix.T + matrix[:, 0]))
