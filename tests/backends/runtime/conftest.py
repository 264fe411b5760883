import pytest

from slotserve.backends.cpu import CpuBackend
from slotserve.backends.machine import host
from slotserve.backends.paddle import PaddleBackend


@pytest.fixture(params=["cpu", *(pytest.param(name, marks=pytest.mark.slow) for name in ("torch", "paddle"))])
def backend(request, monkeypatch):
    """Makes a new one of each step backend that really runs here."""
    if request.param == "paddle":  # its threads would spin for a core that the other test worker holds
        monkeypatch.setattr(host, "usable_cores", lambda: 1)
    if request.param == "torch":
        from tests.backends.torch.helpers import backend as torch_on_cpu

        return torch_on_cpu
    return {"cpu": CpuBackend, "paddle": PaddleBackend}[request.param]
