import pytest

from slotserve.backends.ascend.ops import AscendOps
from slotserve.backends.ascend.options import AscendOptions
from slotserve.backends.ascend.vendor import open_npu
from tests.support.mixtures import CASES, EXPERTS, Mixture

from .test_chips import both_chips


@both_chips
@pytest.mark.parametrize(("router", "mlp"), CASES)
def test_every_option_of_the_router_and_the_experts(npu, router, mlp, fallbacks):
    for held in (range(EXPERTS), range(3, 7)):
        ops = AscendOps(open_npu(0), "float16", 200, AscendOptions(sampler="host"), expert_parallel=held.start > 0)
        Mixture(router, mlp, held).assert_eager(ops, tolerance=0.02)
        assert ops.uncapturable is None
    assert fallbacks() == []
