import importlib
import os

import pytest
from huggingface_hub import HfApi, constants, hf_hub_url

from tests.support.hub import files_of, mock_hub
from tests.support.plain import save_plain


@pytest.fixture
def hub(tmp_path):
    """A mock hub and an empty cache, for this process and those that it starts."""
    with mock_hub() as hub, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_"))]:
            patch.delenv(name)
        patch.setenv("HF_ENDPOINT", hub.url)
        patch.setenv("HF_HOME", str(tmp_path / "home"))
        patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        patch.setenv("NO_PROXY", "127.0.0.1")
        importlib.reload(constants)  # it reads the variables once
        for url in (HfApi().endpoint, hf_hub_url("some/model", "file")):
            assert url.startswith(hub.url), "this release of the library would reach the real hub"
        yield hub
    importlib.reload(constants)


@pytest.fixture
def go_offline(hub):
    def switch(offline=True):
        os.environ["HF_HUB_OFFLINE"] = str(int(offline))
        importlib.reload(constants)

    yield switch
    os.environ.pop("HF_HUB_OFFLINE", None)


@pytest.fixture(scope="session")
def plain(tmp_path_factory):
    """The files of a tiny Llama."""
    return files_of(save_plain(tmp_path_factory.mktemp("plain")))
