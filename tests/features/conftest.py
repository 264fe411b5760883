import pytest

from slotserve.backends.cpu import CpuBackend
from slotserve.backends.paddle import PaddleBackend
from tests.torch_backend.helpers import backend as torch_on_cpu


@pytest.fixture(params=[CpuBackend, torch_on_cpu, PaddleBackend], ids=["cpu", "torch", "paddle"])
def backend(request):
    """Makes a new one of each step backend that really runs here."""
    return request.param
