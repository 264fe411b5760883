import pytest

from slotserve.backends.paddle.device import Cpu
from slotserve.backends.paddle.ops import PaddleOps
from tests.support.recurrences import KINDS, assert_recurrence_matches, eagerly


@pytest.mark.parametrize("kind", KINDS)
def test_the_portable_recurrences_match_numpy(kind):
    ops = PaddleOps(Cpu(), "float32")
    assert_recurrence_matches(ops, eagerly(ops, ops.to_host), kind)
