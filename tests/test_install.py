"""Installed away from the checkout, as users install it."""

import json
import os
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


async def served_log(requirement, real_model, folder, **variables):
    """Installs it into an empty environment, checks a reply from there, and gives the server's log."""
    run(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
    pip = (sys.executable, "-m", "pip", "--python", folder / "venv/bin/python")
    run(*pip, "install", "--no-compile", requirement, cwd=folder, env=os.environ | variables)
    installed = {package["name"].lower() for package in json.loads(run(*pip, "list", "--format=json"))}
    assert "slotserve" in installed
    assert not installed & {"torch", "transformers", "paddlepaddle", "tensorflow", "jax", "triton", "onnxruntime"}

    with server_process(real_model, command=[folder / "venv/bin/slotserve"]) as server:
        async with connect(server.url) as api:
            reply = await api.post(CHAT, messages=HI, temperature=0, max_tokens=4)
        assert reply["choices"][0]["message"]["content"].startswith("Hello")
        return server.log


async def test_the_wheel_serves_with_no_tensor_framework(wheel, real_model, tmp_path):
    assert "NumPy" not in await served_log(wheel, real_model, tmp_path)


async def test_from_git_with_no_compiler_it_serves_slowly_and_says_so(source, real_model, tmp_path):
    assert "install a C compiler" in await served_log(f"git+{source.as_uri()}", real_model, tmp_path, CC="false")
