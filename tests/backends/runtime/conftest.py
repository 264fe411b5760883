import pytest

from slotserve.backends.cpu import CpuBackend
from slotserve.backends.paddle import PaddleBackend


@pytest.fixture(params=["cpu", *(pytest.param(name, marks=pytest.mark.slow) for name in ("torch", "paddle"))])
def backend(request):
    """Makes a new one of each step backend that really runs here."""
    if request.param == "torch":
        from tests.backends.torch.helpers import backend as torch_on_cpu

        return torch_on_cpu
    return {"cpu": CpuBackend, "paddle": PaddleBackend}[request.param]
