import pytest

from slotserve.backends.paddle.device import Cpu
from slotserve.backends.paddle.ops import PaddleOps
from tests.support.mixtures import CASES, Mixture


@pytest.mark.parametrize(("router", "mlp"), CASES)
def test_every_option_of_the_router_and_the_experts(router, mlp):
    Mixture(router, mlp).assert_eager(PaddleOps(Cpu(), "float32"))
