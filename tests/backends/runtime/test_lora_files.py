"""Adapter folders that would harm the server, or show a client what lies outside --lora-dir."""

import json
import os
import shutil
import subprocess
import threading

import pytest

from slotserve.backends import StartupError
from slotserve.backends.checkpoint.adapter_patterns import first_matches
from slotserve.backends.checkpoint.adapters import CONFIG, WEIGHTS
from slotserve.server.service import adapters
from tests.support.checkpoints import edit_json
from tests.support.engines import cpu, running_engine
from tests.support.http import serving
from tests.support.plain import save_plain_adapter
from tests.support.scripted import Scripted

from .test_lora import LOAD, ask, change


class Recording(Scripted):
    """Notes which adapters reach the device, and does as it is told with them."""

    def __init__(self, model, action=lambda paths: None):
        super().__init__(model, "a")
        self.action = action
        self.calls = []

    async def set_adapters(self, paths):
        self.calls.append(list(paths.values()))
        self.action(list(paths.values()))


@pytest.fixture
def adapter(tmp_path, plain_model):
    return save_plain_adapter(tmp_path / "lora dir/adapter", plain_model)


async def refusal(api, path="adapter"):
    error = await api.error(LOAD, lora_name="x", lora_path=path)
    assert error["param"] == "lora_path"
    assert "/" not in error["message"]
    return error["message"]


def fifo(file):
    file.unlink()
    os.mkfifo(file)


def folder(file):
    file.unlink()
    file.mkdir()


def link_to_itself(file):
    file.unlink()
    file.symlink_to(file.name)


def holding(content):
    return lambda file: file.write_bytes(content)


def header(text):
    return holding(len(text).to_bytes(8, "little") + text)


def pattern(text):
    return lambda file: edit_json(file, alpha_pattern={text: 4})


DAMAGE = {
    "config is a FIFO": (CONFIG, fifo, "not a regular file"),
    "weights are a FIFO": (WEIGHTS, fifo, "not a regular file"),
    "weights are a folder": (WEIGHTS, folder, "not a regular file"),
    "weights are missing": (WEIGHTS, os.unlink, "No such file"),
    "a loop of links": (CONFIG, link_to_itself, "symbolic links"),
    "a huge config": (CONFIG, lambda file: os.truncate(file, 2**30), "limit of 1 MiB"),
    "a deep config": (CONFIG, holding(b'{"a":' + b"[" * 16 + b"]" * 16 + b"}"), "limit of 16 levels"),
    "a bottomless config": (CONFIG, holding(b"[" * 500_000), "limit of 16 levels"),
    "a huge header": (WEIGHTS, header(b"{}" + b" " * 2**21), "limit of 2 MiB"),
    "a bottomless header": (WEIGHTS, header(b'{"a":' * 100_000), "cannot be read as safetensors"),
    "bytes past the tensors": (WEIGHTS, lambda file: os.truncate(file, 2**30), "cannot be read as safetensors"),
    "an exponential pattern": (CONFIG, pattern("(.*)*(.*)*z"), "alpha_pattern takes more than 2 s"),
    "a pattern that fills memory": (CONFIG, pattern("(.?){4000000000}z"), "alpha_pattern takes more than 2 s"),
    "a deep pattern": (CONFIG, pattern("(" * 5000 + ")" * 5000), "alpha_pattern is not valid"),
    "a broken pattern": (CONFIG, pattern("q_proj["), "alpha_pattern is not valid"),
}


@pytest.mark.parametrize("case", DAMAGE)
async def test_costly_files_are_refused_before_the_device_and_at_start_up(plain_model, adapter, case):
    name, damage, problem = DAMAGE[case]
    damage(adapter / name)
    backend = Recording(plain_model)
    async with serving(plain_model, backend, lora_dir=adapter.parent) as api:
        message = await refusal(api)
    assert message.startswith(f"{name}: ")
    assert problem in message
    assert backend.calls == []
    with pytest.raises(StartupError, match=problem):
        async with running_engine(cpu(), plain_model, adapters={"x": adapter}):
            pass


@pytest.mark.parametrize(
    ("module", "columns", "problem"),
    [("q_proj", 2**29, "limit of 8 GiB"), ("q_proj", 2**27, "implies [4, 72]"), ("x" * 10**5, 1, "tensor base_model")],
    ids=["over the limit", "too wide for the model", "with a long name"],
)
async def test_huge_weights_are_refused_unread(plain_model, adapter, monkeypatch, module, columns, problem):
    prefix = f"base_model.model.model.layers.0.self_attn.{module}"
    middle, end = 16 * columns, 16 * (columns + 72)
    tensors = {
        f"{prefix}.lora_A.weight": {"dtype": "F32", "shape": [4, columns], "data_offsets": [0, middle]},
        f"{prefix}.lora_B.weight": {"dtype": "F32", "shape": [72, 4], "data_offsets": [middle, end]},
    }
    file = adapter / WEIGHTS
    header(json.dumps(tensors).encode())(file)
    os.truncate(file, file.stat().st_size + end)  # a hole, which takes no disk
    hashed = []
    monkeypatch.setattr(adapters, "adapter_digest", hashed.append)
    async with serving(plain_model, lora_dir=adapter.parent) as api:
        message = await refusal(api)
    assert problem in message
    assert len(message) <= 500
    assert hashed == []


@pytest.mark.parametrize(
    ("text", "fits"),
    [
        ("q_proj", [0, 2]),
        ("_proj", []),
        ("^model.layers.1.self_attn.q_proj", [0]),
        (r"layers\.1\..*", [0, 1]),
        (r"layers\.\d{2}\.self_attn\.[qv]_proj$", [2]),
        ("(?:up|down)_proj|k_proj", [1]),
        ("^(?!.*mlp).*_proj", [0, 2]),
    ],
)
def test_patterns_mean_what_they_do_to_peft(text, fits):
    modules = ("model.layers.1.self_attn.q_proj", "model.layers.1.mlp.up_proj", "model.layers.12.self_attn.q_proj")
    expected = {module: text if index in fits else ".*" for index, module in enumerate(modules)}
    assert first_matches((text, ".*"), modules) == expected


def test_each_module_of_a_large_model_can_have_a_pattern():
    modules = tuple(f"model.layers.{layer}.self_attn.{name}_proj" for layer in range(126) for name in "qkvogud")
    assert first_matches(modules[::-1], modules) == {module: module for module in modules}


async def test_patterns_are_matched_once_and_beside_the_device(plain_model, adapter, monkeypatch):
    threads, run = [], subprocess.run

    def noted_run(*arguments, **options):
        threads.append(threading.current_thread())
        return run(*arguments, **options)

    pattern("[qv]_proj")(adapter / CONFIG)
    async with serving(plain_model, lora_dir=adapter.parent) as api:
        monkeypatch.setattr(subprocess, "run", noted_run)
        await change(api, LOAD, lora_name="x", lora_path="adapter")
    (thread,) = threads
    assert thread is not threading.main_thread()
    assert thread.name != "slotserve-device"


@pytest.mark.parametrize("name", [CONFIG, WEIGHTS])
async def test_a_file_may_link_only_within_the_folder(plain_model, adapter, tmp_path, name):
    outside = (adapter / name).rename(tmp_path / name)
    (adapter.parent / "hop").symlink_to(outside)
    async with serving(plain_model, lora_dir=adapter.parent) as api:
        for target in (outside, f"../../{name}", "../hop", tmp_path / "absent"):
            (adapter / name).symlink_to(target)
            assert await refusal(api) == f"{name}: is a link, and must stay inside the server's --lora-dir"
            (adapter / name).unlink()
        (adapter / name).symlink_to(shutil.copy(outside, adapter.parent))
        await change(api, LOAD, lora_name="x", lora_path="adapter")


@pytest.mark.parametrize("depth", range(4), ids=["cache", "repository", "snapshots", "snapshot"])
async def test_the_hub_caches_own_links_work_and_no_others(plain_model, adapter, tmp_path, depth):
    cache, parts = tmp_path / "hub", ("models--someone--adapter", "snapshots", "0" * 40)
    snapshot, blobs = cache.joinpath(*parts), cache / parts[0] / "blobs"
    for one in (snapshot, blobs, cache / "blobs/ab"):
        one.mkdir(parents=True)
    shutil.copy(adapter / CONFIG, blobs / "1")
    shutil.copy(adapter / WEIGHTS, cache / "blobs/ab/abcd")
    (blobs / "2").symlink_to("../../blobs/ab/abcd")  # as newer releases of the hub share large files
    (snapshot / CONFIG).symlink_to("../../blobs/1")
    (snapshot / WEIGHTS).symlink_to("../../blobs/2")
    path = "/".join(parts[depth:]) or "."
    async with serving(plain_model, lora_dir=cache.joinpath(*parts[:depth]), lora_modules=[f"plain={adapter}"]) as api:
        await change(api, LOAD, lora_name="linked", lora_path=path)
        assert await ask(api, "linked", cache_salt="1") == await ask(api, "plain", cache_salt="2")
        (blobs / "1").unlink()
        (blobs / "1").symlink_to(adapter / CONFIG)
        assert "inside" in await refusal(api, path)


async def test_no_backends_message_shows_a_path(plain_model, adapter):
    def fail(paths):
        raise StartupError(f"{paths[0]}: {paths[0] / WEIGHTS} does not fit '{plain_model / 'config.json'}'")

    async with serving(plain_model, Recording(plain_model, fail), lora_dir=adapter.parent) as api:
        assert await refusal(api) == f"lora_path: {WEIGHTS} does not fit 'config.json'"
        assert "4096" in (await api.error(LOAD, lora_name="x", lora_path="a/" * 3000))["message"]


async def test_files_that_change_while_loading_are_refused_and_freed(plain_model, adapter):
    backend = Recording(plain_model, lambda paths: edit_json(adapter / CONFIG, lora_alpha=100))
    async with serving(plain_model, backend, lora_dir=adapter.parent) as api:
        assert "changed" in await refusal(api)
    assert backend.calls == [[adapter], []]
