import pytest
import torch

from slotserve.backends.torch.ops import TorchOps
from tests.support.recurrences import KINDS, assert_recurrence_matches, eagerly


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("bfloat16", 4e-3)])
@pytest.mark.parametrize("kind", KINDS)
def test_the_portable_recurrences_match_numpy(kind, precision, tolerance):
    ops = TorchOps(torch.device("cpu"), precision)
    assert_recurrence_matches(ops, eagerly(ops, lambda tensor: tensor.float().numpy()), kind, tolerance=tolerance)
