import logging

import pytest
import torch
import transformers

from tests.support.checkpoints import save_tiny
from tests.support.threads import one_thread  # noqa: F401

from .standin import install

# The smallest sizes at which both chips use every fused operator.
FUSABLE = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "head_dim": 64}
FUSABLE_EXPERTS = {**FUSABLE, "moe_intermediate_size": 32}


def save_encoder(folder):
    """A tiny BERT, which is also the oracle."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_hidden_layers": 2}
    config = transformers.BertConfig(vocab_size=200, max_position_embeddings=64, initializer_range=0.2, **sizes)
    model = transformers.BertModel(config).half()
    model.save_pretrained(folder)
    return model.float().eval()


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
    return lambda: [message for message in caplog.messages if "instead" in message or "without them" in message]


@pytest.fixture(scope="session")
def fusable(tmp_path_factory):
    """A tiny checkpoint's folder and its oracle."""
    folder = tmp_path_factory.mktemp("fusable")
    return folder, save_tiny(folder, "llama", dtype="float16", attention_bias=True, **FUSABLE)
