import pytest

from slotserve.backends.paddle.install import import_paddle
from tests.support.checkpoints import save_tiny

import_paddle()  # before any test module imports it plainly, which would change the whole test process


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    save_tiny(folder, "llama", dtype="bfloat16", head_dim=32)
    return folder


@pytest.fixture
def gpu(monkeypatch):
    from .gpu_stand_in import StandInGpu

    return StandInGpu(monkeypatch)
