import pytest

from slotserve.backends.cpu import CpuBackend
from slotserve.backends.paddle import PaddleBackend
from slotserve.backends.torch import TorchBackend


@pytest.fixture(params=[CpuBackend, TorchBackend, PaddleBackend], ids=["cpu", "torch", "paddle"])
def backend(request):
    """Makes a new one of each step backend that really runs here."""
    return request.param
