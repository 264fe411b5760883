"""The deployment files, as far as they can be checked without a cluster's tools."""

import json
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import yaml

from tests.deploy.fleet import CHART, samples, shipped_router_flags
from tests.deploy.programs import Programs
from tests.support.processes import ROOT

DOCKERFILE = ROOT / "Dockerfile"


def test_hadolint_passes_the_dockerfile():
    done = subprocess.run([Path(sys.executable).with_name("hadolint"), DOCKERFILE], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_each_backend_has_a_target_and_a_compose_service():
    backends = re.findall(r'^(\w+) = "slotserve\.backends\.', (ROOT / "pyproject.toml").read_text(), re.MULTILINE)
    _, *parts = re.split(r"^FROM \S+ AS (\w+)$", DOCKERFILE.read_text(), flags=re.MULTILINE)
    stages = dict(zip(parts[::2], parts[1::2], strict=True))
    services = yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())["services"]
    assert stages.keys() - {"build"} == services.keys() - {"relay"} == {*backends, "router"}
    assert services["relay"]["depends_on"].keys() == {*backends, "router"}
    assert [name for name, service in services.items() if "ports" in service] == ["relay"]
    for backend in backends:
        assert services[backend]["build"]["target"] == backend
        for line in (
            f"ENV SLOTSERVE_BACKEND={backend} ",
            "USER 10001",
            "VOLUME /models",
            "HEALTHCHECK",
            "ENTRYPOINT [",
        ):
            assert f"\n{line}" in stages[backend], (backend, line)


def test_the_vendor_wrapper_tells_nnal_its_abi_and_hides_the_command_from_the_scripts(tmp_path):
    for name, folder in {"TOOLKIT": "ascend-toolkit", "NNAL": "nnal/atb"}.items():
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "set_env.sh").write_text(f'export {name}="[$*]"')
    wrapper = (ROOT / "deploy/image/with-vendor-environment.sh").read_text().replace("/usr/local/Ascend", str(tmp_path))
    command = ["bash", "-c", wrapper, "wrapper", "printenv", "TOOLKIT", "NNAL"]
    assert subprocess.run(command, capture_output=True, text=True).stdout.split() == ["[]", "[--cxx_abi=1]"]


def test_the_router_that_ships_is_the_one_that_is_tested():
    assert f"vllm-router=={version('vllm-router')}\n" in DOCKERFILE.read_text()
    command = yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())["services"]["router"]["command"]
    assert command.rpartition("}")[2].split() == shipped_router_flags()


def test_a_worker_or_the_relay_exports_every_metric_that_is_queried(tmp_path):
    with Programs(tmp_path) as programs:
        worker, relay = (samples(program.url) for program in programs.with_every_metric())
    exported = {one.name for one in worker if {"backend", "model_name"} <= one.labels.keys()}
    exported |= {one.name for one in relay if one.name.startswith("slotserve:relay_")}
    dashboard = json.loads((CHART / "files/dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    assert all("by (backend" in query or "slotserve:relay_" in query for query in queries)
    queries += re.findall(r"query: (.*)", (CHART / "templates/autoscaling.yaml").read_text())
    assert len(queries) > len(dashboard["panels"])
    for query in queries:
        names = set(re.findall(r"\w+:\w+", query))
        assert names, query
        assert names <= exported, query
