"""The CUDA tests run on a GPU where there is one, and otherwise in Triton's interpreter, on a stand-in for CUDA."""

import logging

import pytest
import torch

from tests.support.threads import one_thread  # noqa: F401

from .stand_in import HAS_GPU, StandInCuda, interpret_triton


@pytest.fixture(scope="session")
def kernel_device():
    """Ask for this before importing the kernels, since Triton decides at import whether to interpret them."""
    if HAS_GPU:
        yield torch.device("cuda", 0)
        return
    with pytest.MonkeyPatch.context() as patch:
        interpret_triton(patch)
        yield torch.device("cpu")


@pytest.fixture
def stand_in(kernel_device, monkeypatch):
    if HAS_GPU:
        pytest.skip("the kernels are compiled for the real GPU")
    return StandInCuda(monkeypatch)


@pytest.fixture
def cuda(kernel_device, monkeypatch):
    """Makes `device=cuda` work, one way or the other."""
    if not HAS_GPU:
        StandInCuda(monkeypatch)


@pytest.fixture
def warnings(caplog):
    return lambda: [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
