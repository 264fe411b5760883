"""The real router and real workers, on loopback."""

import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import ExitStack, asynccontextmanager, contextmanager
from pathlib import Path

import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.http import connect
from tests.support.ports import free_port
from tests.support.processes import ROOT, ServerProcess, environment, server_process

CHART = ROOT / "deploy/chart"
KEY = "fleet-key"
AUTHORIZED = {"Authorization": f"Bearer {KEY}"}


def get(url, headers=None):
    """The status and the body. Status 0 means that nothing listens."""
    try:
        with urllib.request.urlopen(urllib.request.Request(url, headers=headers or {}), timeout=30) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError:
        return 0, ""


@asynccontextmanager
async def authorized(url):
    async with connect(url) as api:
        api.session.headers.update(AUTHORIZED)
        yield api


def wait_until(condition, seconds=90, explain=lambda: ""):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"the condition never held\n{explain()}"
        time.sleep(0.05)


def samples(url):
    return [sample for family in text_string_to_metric_families(get(f"{url}/metrics")[1]) for sample in family.samples]


def shipped_router_flags():
    flags = yaml.safe_load((CHART / "values.yaml").read_text())["router"]["flags"]
    return [f"--{name}={value}" for name, value in flags.items()]


@contextmanager
def background(*command, env=None):
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        process = subprocess.Popen(list(map(str, command)), env=environment(env), stdout=log, stderr=subprocess.STDOUT)
        try:
            yield ServerProcess(process, Path(log.name))
        finally:
            process.kill()
            process.wait()


@contextmanager
def router_process(*flags, env=None):
    port = free_port()
    addresses = (
        "--host=127.0.0.1",
        f"--port={port}",
        "--prometheus-host=127.0.0.1",
        f"--prometheus-port={free_port()}",
    )
    with background(sys.executable, "-m", "vllm_router.launch_router", *flags, *addresses, env=env) as router:
        router.url = f"http://127.0.0.1:{port}"
        wait_until(lambda: get(f"{router.url}/liveness")[0] == 200, explain=lambda: router.log)
        yield router


def worker_process(model, backend, port, env=None, **how):
    """It listens, and may still be loading."""
    flags = ("--backend", backend, "--port", port, "--served-model-name", "tiny", "--dtype", "float32")
    flags += ("--threads", 1, "--kv-cache-tokens", 65536, "--max-num-seqs", 32)
    return server_process(model, *flags, env={"SLOTSERVE_API_KEY": KEY, **(env or {})}, ready=False, **how)


def shipped_router(workers):
    """With the chart's flags, once the workers are ready."""
    for worker in workers:
        worker.wait_for_log("ready: ")
    return router_process(*shipped_router_flags(), "--worker-urls", *(worker.url for worker in workers))


class Fleet(ExitStack):
    """One worker for each backend, behind a router that has the chart's flags."""

    BACKENDS = ("cpu", "torch", "paddle")

    def __init__(self, model):
        super().__init__()
        self.model, self.workers = model, {}

    def open(self):
        for backend in self.BACKENDS:
            self.start(backend)
        self.router = self.enter_context(shipped_router(self.workers.values()))

    def start(self, backend):
        """A worker that has run before comes back at the same address."""
        port = self.workers[backend].url.rpartition(":")[2] if backend in self.workers else free_port()
        self.workers[backend] = self.enter_context(worker_process(self.model, backend, port))

    def metric(self, backend, name, **labels):
        found = [one for one in samples(self.workers[backend].url) if one.name == name]
        assert found, name
        return sum(one.value for one in found if labels.items() <= one.labels.items())
