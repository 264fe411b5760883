"""Which commit is served, which files are fetched, and when a cached copy is trusted."""

import errno
import fcntl
import json
import logging
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download, scan_cache_dir, snapshot_download

from slotserve.backends import StartupError
from slotserve.backends.checkpoint import open_weights
from slotserve.server.service.hub import resolve_model
from tests.support.hub import files_of

from .repositories import INDEX, NAME, WEIGHTS, configured, embedding, encoded, sharded, without

BARE = ("config.json", "tokenizer.json", WEIGHTS)
SHARDS = ("pytorch_model-00001.safetensors", "parts/second.safetensors")


def cached(*path):
    return Path(constants.HF_HUB_CACHE, "models--some--model", *path)


def fetch_singly(*files, revision=None):
    """As transformers does, which leaves no listing."""
    for file in files:
        hf_hub_download(NAME, file, revision=revision)


def refusal(name=NAME, **options):
    with pytest.raises(StartupError) as caught:
        resolve_model(name, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def warnings(caplog):
    return [record.message for record in caplog.records if record.name.startswith("slot") and record.levelno > 20]


@pytest.fixture
def read_only(monkeypatch):
    """Root may write whatever the modes say, so the volume's refusal is simulated."""

    def refuse(path, *_, **__):
        raise OSError(errno.EROFS, "Read-only file system", str(path))

    def switch():
        monkeypatch.setattr(Path, "mkdir", refuse)
        monkeypatch.setattr(Path, "write_bytes", refuse)

    return switch


@pytest.mark.parametrize("is_sharded", [False, True])
def test_modelslims_files_are_fetched_by_their_own_names(hub, plain, is_sharded):
    files = sharded(plain, "quant_model_weights-1.safetensors") if is_sharded else dict(plain)
    main = "quant_model_weights.safetensors.index.json" if is_sharded else "quant_model_weight_w8a8.safetensors"
    files[main] = files.pop(INDEX if is_sharded else WEIGHTS)
    stale = encoded({"weight_map": {"lm_head.weight": "model-1.safetensors"}})
    hub.push(NAME, {**files, INDEX: stale, "quant_model_description.json": encoded({"lm_head.weight": "FLOAT"})})
    folder = resolve_model(NAME)
    with open_weights(folder) as weights:
        assert "model.norm.weight" in weights
    (folder / "quant_model_description.json").unlink()
    assert (resolve_model(NAME) / "quant_model_description.json").exists()


def test_only_what_is_needed_is_fetched_and_only_once(hub, plain, caplog):
    caplog.set_level(logging.INFO, "slotserve")
    unwanted = {"pytorch_model.bin": b"1", "consolidated.safetensors": b"2", "onnx/config.json": b"{}"}
    commit = hub.push(NAME, {**plain, **unwanted})
    assert WEIGHTS not in files_of(resolve_model(NAME, text_only=True))
    folder = resolve_model(NAME)
    assert files_of(folder) == plain
    assert sorted(hub.downloads) == sorted(plain)
    hub.requests.clear()
    caplog.clear()
    assert resolve_model(NAME) == resolve_model(NAME, text_only=True) == folder
    assert hub.requests == []
    assert f"{NAME} is at commit {commit}" in caplog.text


def test_the_library_can_use_the_cache_that_is_left(hub, plain, go_offline):
    hub.push(NAME, plain)
    folder = resolve_model(NAME)
    go_offline()
    assert Path(hf_hub_download(NAME, WEIGHTS)).parent == folder
    assert scan_cache_dir().warnings == []


def test_a_warm_start_imports_no_http_client(hub, plain):
    hub.push(NAME, plain)
    resolve_model(NAME)
    program = f"import sys; from slotserve.server.service.hub import *; resolve_model({NAME!r}); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert "slotserve.server.service.hub" in modules
    assert not {"huggingface_hub.file_download", "huggingface_hub.hf_api", "httpx", "httpx2", "requests"} & {*modules}


@pytest.mark.parametrize("with_listing", [False, True])
def test_a_partial_cache_is_filled(hub, plain, with_listing):
    files = {**embedding(plain), "generation_config.json": b"{}", "additional_chat_templates/tool_use.jinja": b"x"}
    hub.push(NAME, files)
    if with_listing:
        snapshot_download(NAME, allow_patterns=list(BARE))
    else:
        fetch_singly(*BARE)
    assert files_of(resolve_model(NAME)) == files


@pytest.mark.parametrize(
    "lost",
    ["modules.json", "1_Pooling/config.json", f"2_Dense/{WEIGHTS}", "chat_template.jinja", "generation_config.json"],
)
def test_a_cache_known_to_be_partial_is_refused_offline_and_heals_online(hub, plain, go_offline, lost):
    files = {**embedding(plain), "generation_config.json": b"{}", "chat_template.jinja": b"x"}
    hub.push(NAME, files)
    folder = resolve_model(NAME)
    (folder / lost).resolve().unlink()
    go_offline()
    assert f"lacks {lost}" in refusal()
    go_offline(False)
    assert files_of(resolve_model(NAME)) == files


@pytest.mark.parametrize("lost", [SHARDS[1], "1_Pooling/config.json", "tokenizer.json"])
def test_a_copys_own_files_can_show_that_it_is_partial(hub, plain, go_offline, lost):
    files = sharded(embedding(plain), *SHARDS)
    hub.push(NAME, files)
    fetch_singly(*without(files, lost))
    go_offline()
    assert f"lacks {lost}" in refusal()


def test_a_cache_from_hf_download_needs_no_hub(hub, plain, caplog):
    """Nor does it need the files that nothing here reads."""
    hub.push(NAME, {**plain, "vocab.json": b"{}", "chat_template.json": b"{}"})
    folder = snapshot_download(NAME, ignore_patterns=["vocab.json", "chat_template.json"])
    hub.requests.clear()
    assert resolve_model(NAME) == Path(folder)
    assert (hub.requests, warnings(caplog)) == ([], [])


def test_the_processors_template_is_needed_where_it_is_the_only_one(hub, plain):
    hub.push(NAME, {**plain, "tokenizer_config.json": b"{}", "chat_template.json": b"{}"})
    snapshot_download(NAME, ignore_patterns=["chat_template.json"])
    assert "chat_template.json" in files_of(resolve_model(NAME))


@pytest.mark.parametrize("trouble", ["offline", 401, 503])
def test_a_cache_without_a_listing_is_used_with_a_warning_when_the_hub_cannot_tell(
    hub, plain, go_offline, caplog, trouble
):
    hub.push(NAME, plain)
    fetch_singly(*plain)
    if trouble == "offline":
        go_offline()
    else:
        hub.status = trouble
    assert files_of(resolve_model(NAME)) == plain
    (warning,) = warnings(caplog)
    assert "may lack files" in warning


def test_an_upgrade_keeps_the_cached_commit_and_asks_once(hub, plain):
    commit = hub.push(NAME, plain)
    fetch_singly(*plain)
    hub.push(NAME, configured(plain, rope_theta=5.0))
    hub.downloads.clear()
    assert resolve_model(NAME, text_only=True).name == resolve_model(NAME).name == commit
    hub.requests.clear()
    resolve_model(NAME)
    assert (hub.requests, hub.downloads) == ([], [])


def test_a_cached_commit_that_the_hub_has_lost_gives_way(hub, plain):
    old = hub.push(NAME, plain)
    fetch_singly(*BARE)
    new = hub.push(NAME, plain)
    del hub.commits[NAME, old]
    assert resolve_model(NAME).name == new


def test_a_read_only_cache_serves_if_whole(hub, plain, read_only, caplog):
    hub.push(NAME, {**plain, "vocab.json": b"{}"})
    fetch_singly(*plain)
    read_only()
    assert files_of(resolve_model(NAME)) == plain
    assert warnings(caplog) == []
    assert not cached("slotserve").exists()


def test_a_read_only_cache_is_refused_if_the_hub_shows_it_partial(hub, plain, read_only):
    hub.push(NAME, embedding(plain))
    fetch_singly(*plain)
    read_only()
    assert "lacks modules.json" in (said := refusal())
    assert "Read-only file system" in said


@pytest.mark.parametrize("record", [b"", b"\xff", encoded({"version": 2, "files": list(BARE)})])
def test_a_listing_that_is_damaged_or_of_another_version_counts_as_none(hub, plain, record):
    commit = hub.push(NAME, plain)
    fetch_singly(*BARE)
    for folder in ("slotserve", "trees"):
        cached(folder).mkdir()
        cached(folder, f"{commit}.json").write_bytes(record)
    assert files_of(resolve_model(NAME)) == plain
    assert json.loads(cached("slotserve", f"{commit}.json").read_text()) == {"version": 1, "files": sorted(plain)}


def test_a_revision_is_a_branch_or_a_commit_and_works_offline(hub, plain, go_offline):
    first = hub.push(NAME, plain)
    second = hub.push(NAME, configured(plain, rope_theta=5.0))
    proposed = hub.push(NAME, configured(plain, rope_theta=6.0), "refs/pr/1")
    wanted = {first: first, None: second, "refs/pr/1": proposed}
    for offline in (False, True):
        go_offline(offline)
        assert {revision: resolve_model(NAME, revision=revision).name for revision in wanted} == wanted
    assert "could not be downloaded" in refusal(revision="v2")


def test_bad_revisions(hub, plain, tmp_path):
    hub.push(NAME, plain)
    resolve_model(NAME)
    assert "Revision Not Found" in refusal(revision="v2")
    assert "is a folder" in refusal(str(tmp_path), revision="main")
    assert "with --revision" in refusal(f"{NAME}@v2")
    for revision in ("../main", "/main", "x" * 201):
        assert "--revision must be" in refusal(revision=revision)


def test_a_cache_filled_by_commit_serves_offline(hub, plain, go_offline, caplog):
    commit = hub.push(NAME, plain)
    snapshot_download(NAME, revision=commit)
    go_offline()
    assert resolve_model(NAME).name == commit
    assert "another commit is used" in caplog.text


def test_another_branch_never_stands_in_for_main(hub, plain, go_offline):
    hub.push(NAME, plain, "step-1000")
    resolve_model(NAME, revision="step-1000")
    go_offline()
    assert "could not be downloaded" in refusal()


def test_one_file_of_a_newer_commit_does_not_hide_a_whole_older_one(hub, plain, go_offline):
    old = hub.push(NAME, plain)
    resolve_model(NAME)
    new = hub.push(NAME, configured(plain, rope_theta=5.0))
    fetch_singly("config.json")
    go_offline()
    assert resolve_model(NAME).name == old
    go_offline(False)
    assert resolve_model(NAME).name == new


def test_a_push_during_the_download_changes_nothing(hub, plain):
    commit = hub.push(NAME, plain)
    hub.on_download = lambda _: hub.push(NAME, {**configured(plain, rope_theta=5.0), WEIGHTS: b"new"})
    folder = resolve_model(NAME)
    assert (folder.name, files_of(folder)) == (commit, plain)


def test_shards_are_those_that_the_index_names(hub, plain):
    files = sharded(plain, *SHARDS)
    hub.push(NAME, {**files, "model-00001-of-00001.safetensors": b"stale"})
    assert files_of(resolve_model(NAME)) == files


@pytest.mark.parametrize("path", ["../other.safetensors", "/other.safetensors", "a/../../b", "\0"])
def test_no_file_may_name_one_outside_its_folder(hub, plain, path):
    hub.push(NAME, {**without(plain, WEIGHTS), INDEX: encoded({"weight_map": {"lm_head.weight": path}})})
    assert "no file inside the model's folder" in refusal()
    hub.push(NAME, {**plain, "modules.json": encoded([{"type": "Pooling", "path": path}])})
    assert "not inside the model's folder" in refusal()
    assert hub.weights_sent == []


def test_a_refused_file_is_named_with_the_hubs_reason_and_fetched_at_the_next_start(hub, plain):
    files = embedding(plain, dense="projection")
    hub.push(NAME, files)
    hub.forbidden.add(f"projection/{WEIGHTS}")
    said = refusal()
    assert f"projection/{WEIGHTS}: 403 Forbidden: this token may not read it" in said
    assert "connection" not in said
    hub.forbidden.clear()
    assert files_of(resolve_model(NAME)) == files


def test_an_unknown_name(hub):
    assert "Repository Not Found" in refusal()
    assert not cached().exists()


def test_a_download_of_another_process_is_not_taken_for_abandoned(hub, plain):
    hub.push(NAME, plain)
    shutil.rmtree(resolve_model(NAME))
    live, dead = (cached("blobs", f"{blob}.1234.incomplete") for blob in ("live", "dead"))
    live.touch()
    dead.touch()
    with Path(constants.HF_HUB_CACHE, ".locks", cached().name, "live.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        resolve_model(NAME)
    assert (live.exists(), dead.exists()) == (True, False)
