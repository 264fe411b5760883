"""Installed away from the checkout, as users install it."""

import json
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support.http import CHAT, HI, connect
from tests.support.processes import ROOT, server_process

PACKAGES = ("server", "backends", "sampling")


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of the files as they stand, committed or not."""
    folder = tmp_path_factory.mktemp("source")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    run("git", "init", "--quiet", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "--quiet", "-m", "all", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, source)  # by way of the sdist
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_every_source_under_one_name(source, wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    files = run("git", "ls-files", *PACKAGES, cwd=source).splitlines()
    assert {f"slotserve/{name}" for name in files if not name.endswith((".c", ".h"))} <= names
    assert {name.split("/")[0].split("-")[0] for name in names} == {"slotserve"}


@pytest.mark.parametrize("origin", ["wheel", "git"])
async def test_it_serves_with_no_tensor_framework(origin, source, wheel, real_model, tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    pip = (sys.executable, "-m", "pip", "--python", tmp_path / "venv/bin/python")
    run(*pip, "install", "--no-compile", wheel if origin == "wheel" else f"git+{source.as_uri()}", cwd=tmp_path)
    installed = {package["name"].lower() for package in json.loads(run(*pip, "list", "--format=json"))}
    assert "slotserve" in installed
    assert not installed & {"torch", "transformers", "paddlepaddle", "tensorflow", "jax", "triton", "onnxruntime"}

    with server_process(real_model, command=[tmp_path / "venv/bin/slotserve"]) as server:
        async with connect(server.url) as api:
            reply = await api.post(CHAT, messages=HI, temperature=0, max_tokens=4)
        assert "NumPy" not in server.log
    assert reply["choices"][0]["message"]["content"].startswith("Hello")
