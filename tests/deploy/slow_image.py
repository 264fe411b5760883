"""The Dockerfile's targets, built with buildah on a local Debian base. This needs root, and no registry or engine."""

import json
import os
import re
import shutil
import signal
import ssl
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.deploy.fleet import background, get, shipped_router_flags, wait_until
from tests.support.http import COMPLETIONS, connect
from tests.support.ports import free_port
from tests.support.processes import ROOT

BASE_FILES = ROOT / "build/deploy/base.tar"
# With this machine's certificates, so that the build reaches its packages by the same way.
BASE = """FROM scratch
ADD base.tar /
COPY certificates.crt /opt/certificates.crt
ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin PIP_CERT=/opt/certificates.crt
"""
# A vendor's base as pip sees it: the framework is there already. With the cpu image below, so is everything else.
VENDOR_BASE = """FROM localhost/cpu
USER 0
RUN userdel slotserve && PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip uninstall --yes slotserve
COPY site /opt/site
ENV PYTHONPATH=/opt/site
"""
FRAMEWORKS = {"torch": "2.10.0", "torch_npu": "2.10.0.post4", "tensorrt_llm": "1.2.1", "paddlepaddle_gpu": "3.2.0"}


class Buildah:
    def __init__(self, folder):
        self.command = ("buildah", "--storage-driver=vfs", f"--root={folder}/root", f"--runroot={folder}/run")

    def __call__(self, *arguments):
        done = subprocess.run([*self.command, *map(str, arguments)], capture_output=True, text=True, timeout=1200)
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        return done.stdout.strip()

    def build(self, tag, context, *flags):
        self("bud", "--isolation=chroot", "--pull-never", "--format=docker", f"--tag={tag}", *flags, context)

    def target(self, name, *flags):
        bases = [f"--build-arg={kind}_BASE=localhost/vendor" for kind in ("TORCH", "TRTLLM", "ASCEND", "PADDLE")]
        self.build(name, ROOT, f"--target={name}", "--build-arg=CPU_BASE=localhost/base", *bases, *flags)
        return Container(self, name)


class Container:
    def __init__(self, buildah, image):
        self.buildah, self.name = buildah, buildah("from", "--pull-never", image)
        self.config = json.loads(buildah("inspect", "--type=image", image))["Docker"]["config"]

    def run(self, *command, options=()):
        return background(*self.buildah.command, "run", "--isolation=chroot", *options, self.name, "--", *command)

    def status_of(self, *command, options=()):
        with self.run(*command, options=options) as run:
            return run.process.wait(120)

    @contextmanager
    def started(self, *arguments, options=()):
        """As an engine starts it. Yields buildah's process, and the id of the one that an engine would signal."""
        with self.run(*self.config["Entrypoint"], *(arguments or self.config["Cmd"]), options=options) as run:
            wait_until(lambda: first_program(run.process.pid), explain=lambda: run.log)
            pid = first_program(run.process.pid)
            try:
                yield run, pid
            finally:
                if run.process.poll() is None:
                    os.kill(pid, signal.SIGKILL)


def first_program(pid):
    """The first process below buildah's own."""
    with suppress(OSError):  # buildah's helpers come and go
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in children.read_text().split():
                is_buildah = "buildah" in Path(f"/proc/{child}/exe").readlink().name
                if found := first_program(child) if is_buildah else int(child):
                    return found
    return None


def user_of(pid):
    return int(Path(f"/proc/{pid}/status").read_text().partition("Uid:")[2].split()[0])


async def check_a_stream_ends_after_sigterm(url, pid):
    body = {"prompt": "Hello", "max_tokens": 1000, "ignore_eos": True, "stream": True}
    async with connect(url) as api, api.session.post(COMPLETIONS, json=body) as response:
        os.kill(pid, signal.SIGTERM)
        assert (await response.text()).endswith("data: [DONE]\n\n")


@pytest.fixture(scope="module")
def buildah(tmp_path_factory):
    folder = tmp_path_factory.mktemp("buildah")
    context = folder / "base"
    context.mkdir()
    shutil.copy(BASE_FILES, context)
    shutil.copy(
        ssl.get_default_verify_paths().cafile or "/etc/ssl/certs/ca-certificates.crt", context / "certificates.crt"
    )
    (context / "Dockerfile").write_text(BASE)
    buildah = Buildah(folder)
    buildah.build("base", context)
    yield buildah
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def cpu(buildah):
    return buildah.target("cpu")


@pytest.fixture(scope="module")
def options(tiny_model, tmp_path_factory):
    """A volume that another user may read, and settings by environment alone."""
    model = shutil.copytree(tiny_model, tmp_path_factory.mktemp("models") / "tiny")
    for path in (model, *model.iterdir()):
        path.chmod(0o755)
    settings = {"MODEL": "/models/tiny", "HOST": "127.0.0.1", "PORT": free_port(), "KV_CACHE_TOKENS": 4096}
    return [
        f"--volume={model}:/models/tiny:ro",
        *(f"--env=SLOTSERVE_{name}={value}" for name, value in settings.items()),
    ]


async def test_the_cpu_image_serves_as_non_root_and_drains_on_sigterm(cpu, options):
    health_check = cpu.config["Healthcheck"]["Test"][1:]
    assert cpu.status_of(*health_check, options=options) == 1
    with cpu.started(options=options) as (run, pid):
        url = run.wait_for_log(r"ready: \S+ at (\S+)/v1")[1]
        assert user_of(pid) == 10001
        assert cpu.status_of(*health_check, options=options) == 0
        async with connect(url) as api:
            reply = await api.post(COMPLETIONS, prompt="Hello", max_tokens=4, ignore_eos=True)
            assert (reply["usage"]["completion_tokens"], reply["system_fingerprint"]) == (4, "slotserve-cpu")
        await check_a_stream_ends_after_sigterm(url, pid)
        assert run.process.wait(60) == 0
        assert "draining" in run.log


def test_the_cpu_image_has_its_kernels_and_zmq_no_compiler_and_a_writable_model_folder(cpu):
    kernels = "from slotserve.backends.cpu.library import built_levels; assert built_levels()"
    assert cpu.status_of("python3", "-c", kernels) == 0
    assert cpu.status_of("python3", "-c", "import zmq") == 0
    assert cpu.status_of("sh", "-c", "! command -v gcc && touch $HF_HOME/file") == 0
    assert list(cpu.config["Volumes"]) == ["/models"]


def test_the_charts_gate_passes_in_the_image(cpu, options):
    assert cpu.status_of("slotserve", "verify", "--report=/tmp/verify.json", options=options) == 0


def test_the_vendor_wrapper_sources_the_environment_and_becomes_the_command(cpu, tmp_path):
    (tmp_path / "set_env.sh").write_text('export FROM_VENDOR="with $# arguments"\n')
    tmp_path.chmod(0o755)
    command = ("/opt/slotserve/with-vendor-environment.sh", "sh", "-c", 'echo "$FROM_VENDOR, as $$."; exec sleep 60')
    with cpu.run(*command, options=[f"--volume={tmp_path}:/usr/local/Ascend/ascend-toolkit:ro"]) as run:
        said = int(run.wait_for_log(r"with 0 arguments, as (\d+)\.")[1])
        pid = first_program(run.process.pid)
        os.kill(pid, signal.SIGTERM)
        assert said == pid


async def test_the_router_image_routes_to_the_cpu_image(buildah, cpu, options):
    router, port = buildah.target("router"), free_port()
    with cpu.started(options=options) as (worker, _):
        flags = ["--worker-urls", worker.wait_for_log(r"ready: \S+ at (\S+)/v1")[1], *shipped_router_flags()]
        flags += ["--host=127.0.0.1", f"--port={port}", f"--prometheus-port={free_port()}"]
        with router.started(*flags) as (run, pid):
            wait_until(lambda: get(f"http://127.0.0.1:{port}/readiness")[0] == 200, explain=lambda: run.log)
            assert user_of(pid) == 10001
            await check_a_stream_ends_after_sigterm(f"http://127.0.0.1:{port}", pid)
            run.process.wait(60)


async def test_the_relay_runs_from_the_cpu_image_and_drains_on_sigterm(cpu, options):
    with cpu.started(options=options) as (worker, _):
        upstream = worker.wait_for_log(r"ready: \S+ at (\S+)/v1")[1]
        settings = {"UPSTREAM": upstream, "HOST": "127.0.0.1", "PORT": free_port()}
        variables = [f"--env=SLOTSERVE_{name}={value}" for name, value in settings.items()]
        with cpu.started("relay", options=variables) as (run, pid):
            url = run.wait_for_log(r"ready: the relay at (\S+)/v1")[1]
            assert user_of(pid) == 10001
            assert cpu.status_of(*cpu.config["Healthcheck"]["Test"][1:], options=variables) == 0
            await check_a_stream_ends_after_sigterm(url, pid)
            assert run.process.wait(60) == 0


@pytest.fixture(scope="module")
def vendor_dockerfile(buildah, cpu, tmp_path_factory):
    """Builds the stand-in base. The Dockerfile that it returns takes the cpu image's wheel, to save compiling again."""
    folder = tmp_path_factory.mktemp("vendor")
    for name, version in FRAMEWORKS.items():
        (record := folder / f"site/{name}-{version}.dist-info").mkdir(parents=True)
        (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    (folder / "site/torch.py").write_text("class version:\n    cuda = None\n")
    (folder / "Dockerfile").write_text(VENDOR_BASE)
    buildah.build("vendor", folder)
    text = (ROOT / "Dockerfile").read_text()
    (folder / "quick").write_text(re.sub(r"(?s)FROM \S+ AS build\n.*?\n\n", "FROM localhost/cpu AS build\n\n", text))
    return folder / "quick"


@pytest.mark.parametrize("backend", ["torch", "trtllm", "ascend", "paddle"])
def test_a_vendor_target_builds_on_a_stand_in_base_and_starts_its_backend(buildah, vendor_dockerfile, options, backend):
    image = buildah.target(backend, f"--file={vendor_dockerfile}")
    with image.run(*image.config["Entrypoint"], *image.config["Cmd"], options=options) as run:
        run.wait_for_log(rf"backend '?{backend}\b")
        assert run.process.wait(120) == 1, "with no framework it cannot serve"
    buildah("rm", image.name)
    buildah("rmi", backend)
