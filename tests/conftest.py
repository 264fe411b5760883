import os
import random
import secrets
import socket
import sys
from unittest import mock

import hypothesis
import pytest

from tests.support.checkpoints import REAL_MODEL, add_text_files, save_tiny
from tests.support.plain import save_plain
from tests.support.processes import server_process

pytest_plugins = ["tests.support.quick"]

# The oracle warns of some things once in a process, which would fail whichever test of our own log came first.
os.environ["TRANSFORMERS_VERBOSITY"] = "error"

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests share fixtures, and these folders' tests share an install, so each runs on one worker."""
    for item in items:
        shared = item.path.parent.name in ("clients", "deploy")
        item.add_marker(pytest.mark.xdist_group(item.path.parent.name + ("" if shared else f".{item.path.stem}")))


@pytest.fixture(autouse=True)
def same_draws_in_any_order(request):
    """Seeds torch, and the requests without a seed that this process serves."""
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)
    with mock.patch.object(secrets, "randbits", random.Random(request.node.name).getrandbits):
        yield


@pytest.fixture
def closed_port():
    """Bound, so that it is nobody else's, and not listening."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield unused.getsockname()[1]


@pytest.fixture(scope="session")
def plain_model(tmp_path_factory):
    """Needs no download and no framework, so prefer it."""
    return save_plain(tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="session")
def real_model():
    from slotserve.server.service.hub import resolve_model

    return resolve_model(REAL_MODEL)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory, real_model):
    """Random weights behind the real model's tokenizer and template."""
    folder = tmp_path_factory.mktemp("tiny")
    save_tiny(folder, "llama", vocab_size=49152, max_position_embeddings=1024, tie_word_embeddings=True, eos_token_id=2)
    add_text_files(folder, real_model)
    return folder


@pytest.fixture(scope="session")
def oracle(real_model):
    """The real model and its tokenizer, in transformers and float32."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(real_model, dtype=torch.float32).requires_grad_(False)
    return model, AutoTokenizer.from_pretrained(real_model)


@pytest.fixture(scope="session")
def real_server(real_model):
    with server_process(REAL_MODEL, "--backend", "cpu", "--kv-cache-tokens", "16384") as server:
        yield server


@pytest.fixture
def client(real_server):
    import openai

    with openai.OpenAI(base_url=f"{real_server.url}/v1", api_key="none", max_retries=0, timeout=60) as client:
        yield client
