import importlib
import sys
from pathlib import Path

import pytest
import torch

from tests.backends.trtllm.models import forget_models, save_engine
from tests.support.checkpoints import save_tiny

VERSIONS = {"1.1": "1.1.0", "1.2": "1.2.1", "early 1.3": "1.3.0rc20", "1.3": "1.3.0rc29"}


def _forget_library():
    # A copy, since a thread that a test left hanging may still import.
    for name in [name for name in sys.modules.copy() if name.partition(".")[0] == "tensorrt_llm"]:
        del sys.modules[name]


@pytest.fixture
def install(monkeypatch):
    """Makes the stand-in importable as one release, and returns its controls."""
    installed, threads = [], torch.get_num_threads()
    torch.set_num_threads(1)  # more would spin against the loops' threads

    def install(series):
        monkeypatch.setenv("TENSORRT_LLM_STANDIN_VERSION", VERSIONS[series])
        monkeypatch.syspath_prepend(Path(__file__).parent / "standin")
        _forget_library()
        installed.append(importlib.import_module("tensorrt_llm.bench"))
        return installed[-1]

    yield install
    for bench in installed:
        bench.calls_return.set()
        for core in bench.cores:
            core.stop()
        for worker in bench.workers:
            worker.kill()
            worker.wait()
    _forget_library()
    torch.set_num_threads(threads)


@pytest.fixture(scope="package")
def small(tmp_path_factory):
    """A checkpoint of 203 tokens, without a tokenizer."""
    folder = tmp_path_factory.mktemp("small")
    save_tiny(folder, "llama")
    yield folder
    forget_models()


@pytest.fixture(params=["checkpoint 1.2", "checkpoint 1.3", "engine 1.2"])
def route(request, install, small, tmp_path):
    """The stand-in's controls, a model, and the options that give it logprobs."""
    kind, series = request.param.split()
    if kind == "engine":
        return install(series), save_engine(tmp_path / "engine", small), {"gather_generation_logits": True}
    return install(series), small, {}
