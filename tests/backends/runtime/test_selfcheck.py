import numpy as np
import pytest

from slotserve.backends.model import ExpertWeights
from slotserve.backends.model.reference import NumpyOps
from slotserve.backends.runtime.selfcheck import SelfCheck

EXPERT_FAULTS = {
    "none": lambda weights: weights,
    "counts its experts from 0": lambda weights: weights._replace(held=range(len(weights.held))),
    "drops its last expert": lambda weights: weights._replace(held=weights.held[:-1]),
    "swaps gate and up": lambda weights: weights._replace(gate_up=np.roll(weights.gate_up, 4, axis=1)),
}


@pytest.mark.parametrize("fault", EXPERT_FAULTS)
def test_experts_are_checked_on_a_few_and_built_once(fault, caplog):
    ops, rng, built = NumpyOps(), np.random.default_rng(0), []
    check = SelfCheck(ops, np.asarray, np.asarray)
    gate_up, down = (rng.standard_normal(shape, np.float32) for shape in ((128, 8, 6), (128, 6, 4)))

    def fused(weights):
        built.append(("fused", len(weights.held)))
        return ops.experts(EXPERT_FAULTS[fault](weights), "silu")

    def portable(weights):
        built.append(("portable", len(weights.held)))
        return ops.experts(weights, "silu")

    for _ in range(2):
        check.experts("experts", fused, portable, ExpertWeights(gate_up, down, range(128)))
    chosen = "fused" if fault == "none" else "portable"
    assert built == [("portable", 3), ("fused", 3), (chosen, 128), (chosen, 128)]
    assert caplog.text.count("is off by") == (fault != "none")
