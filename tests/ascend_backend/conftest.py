import logging

import pytest
import torch

from tests.support.checkpoints import save_tiny

from .standin import install

# The smallest sizes at which both chips use every fused operator.
FUSABLE = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "head_dim": 64}


@pytest.fixture(autouse=True)
def one_thread():
    """These tensors are tiny, and on a busy machine torch's threads spend far longer waiting for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def chip():
    """Tests of several chips parametrize this."""
    return "A2"


@pytest.fixture
def npu(chip, monkeypatch):
    standin = install(monkeypatch, chip)
    yield standin
    standin.unregister()


@pytest.fixture
def fallbacks(caplog):
    """The warnings so far that say something else runs instead."""
    caplog.set_level(logging.WARNING)
    return lambda: [message for message in caplog.messages if "instead" in message]


@pytest.fixture(scope="session")
def fusable(tmp_path_factory):
    """A tiny checkpoint's folder and its oracle."""
    folder = tmp_path_factory.mktemp("fusable")
    return folder, save_tiny(folder, "llama", dtype="float16", attention_bias=True, **FUSABLE)
