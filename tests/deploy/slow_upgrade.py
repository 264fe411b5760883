"""The released chart, installed on a real API server and upgraded in place to this one."""

import subprocess

import pytest

from tests.deploy.chart import RELAY, container_of, selected, variables
from tests.deploy.cluster import WITHOUT_OPERATORS, running_cluster
from tests.deploy.fleet import CHART
from tests.support.processes import ROOT

RELEASE = "b58db88"


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """That commit's deploy folder."""
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE, "deploy"], capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks commit {RELEASE}")
    folder = tmp_path_factory.mktemp("released")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder / "deploy"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with running_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


def state(objects):
    """What must not change. The router may gain a default flag, which restarts it and loses nothing."""
    found = {}
    for (kind, name), one in objects.items():
        is_router = kind == "Deployment" and name.endswith("-router")
        found[kind, name] = one["metadata"]["uid"], one["spec"]["selector"] if is_router else one["spec"]
    return found


@pytest.mark.parametrize("file", ["chart/values.yaml", "mixed-fleet.yaml"])
@pytest.mark.parametrize("reuse", [False, True])
def test_released_values_upgrade_with_no_worker_replaced(cluster, released, file, reuse):
    name, values = f"{file[:5]}-{reuse}".lower(), (f"--values={released / file}", WITHOUT_OPERATORS)
    before = cluster.install(name, released / "chart", *values)
    after = cluster.install(name, CHART, *(["--reuse-values"] if reuse else values))
    assert len(before) >= 3
    assert state(after) == state(before)
    was, now = (container_of(objects, f"{name}-router") for objects in (before, after))
    assert set(was.pop("args")) <= set(now.pop("args"))
    assert was == now


def test_a_released_fleet_gains_the_relay_in_two_steps_and_can_go_back(cluster, released):
    values = (f"--values={released}/mixed-fleet.yaml", WITHOUT_OPERATORS)
    before = cluster.install("llm", released / "chart", *values)
    refused = cluster.helm("upgrade", "llm", CHART, "--reuse-values", values=RELAY)
    assert "--reset-then-reuse-values" in refused.stderr

    standby = cluster.install("llm", CHART, "--reset-then-reuse-values", "--set=relay.standby=true", values=RELAY)
    assert standby.keys() - before.keys() == {("Deployment", "llm-relay"), ("Service", "llm-router")}
    assert all(state(standby)[key] == was for key, was in state(before).items())

    serving = cluster.install("llm", CHART, *values, values=RELAY)
    service = serving["Service", "llm"]["spec"]
    assert selected(serving, service["selector"]) == {"llm-relay"}
    assert service["clusterIP"] == before["Service", "llm"]["spec"]["clusterIP"]
    assert variables(container_of(serving, "llm-cpu"))["SLOTSERVE_SHUTDOWN_DELAY"] == "0"

    assert state(cluster.install("llm", CHART, *values)) == state(before)
