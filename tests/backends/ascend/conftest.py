import logging

import pytest

from tests.support.checkpoints import save_tiny
from tests.support.threads import one_thread  # noqa: F401

from .standin import install

# The smallest sizes at which both chips use every fused operator.
FUSABLE = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "head_dim": 64}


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
