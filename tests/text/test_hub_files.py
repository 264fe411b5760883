"""Which of a repository's files are fetched, and which make it count as cached."""

import huggingface_hub
import pytest
from huggingface_hub.utils import filter_repo_objects

from slotserve.server.hub import resolve_model

TEXT, ADAPTER = ["tokenizer.json", "tokenizer_config.json"], ["adapter_config.json", "adapter_model.safetensors"]


@pytest.mark.parametrize(
    ("files", "text_only", "wanted"), [([*TEXT, "model.safetensors"], True, TEXT), (ADAPTER, False, ADAPTER)]
)
def test_only_what_is_needed_is_fetched_and_only_once(tmp_path, monkeypatch, files, text_only, wanted):
    def download(name, **patterns):
        for file in filter_repo_objects(files, **patterns):
            (tmp_path / file).touch()
        return str(tmp_path)

    def cached(name, file):
        return str(tmp_path / file) if (tmp_path / file).exists() else None

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", cached)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert resolve_model("some/name", text_only=text_only) == tmp_path
    assert sorted(file.name for file in tmp_path.iterdir()) == wanted
    monkeypatch.setattr(huggingface_hub, "snapshot_download", None)
    assert resolve_model("some/name", text_only=text_only) == tmp_path
