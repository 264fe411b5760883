"""The chart and the compose file, under the programs that read them."""

import json
import subprocess
from dataclasses import fields
from urllib.parse import urlencode

import pytest

from slotserve.server import ServeSettings
from tests.deploy.chart import MIXED_FLEET, helm, pod_of, render, variables
from tests.deploy.fleet import CHART, background, free_port, get, wait_until
from tests.support.http import COMPLETIONS, connect
from tests.support.processes import ROOT, environment, server_process

POOL = {"name": "a", "backend": "cpu", "image": "slotserve:cpu"}


def one_pool(**changes):
    return {"pools": [{**POOL, **changes}]}


@pytest.fixture(scope="module")
def mixed():
    return render(f"--values={MIXED_FLEET}")


@pytest.mark.parametrize("flags", [(), (f"--values={MIXED_FLEET}",)])
def test_helm_lint_passes(flags):
    done = helm("lint", "--strict", CHART, *flags)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"modle": "a"}, "modle"),
        ({"model": ""}, "model"),
        ({"pools": []}, "pools"),
        ({"pools": [{"name": "a", "backend": "cpu"}]}, "image"),
        ({"pools": [POOL, POOL]}, "two pools"),
        ({"router": {"flags": {"api-key": "secret"}}}, "api-key"),
        (one_pool(name="router"), "name"),
        (one_pool(name="Big_GPUs"), "name"),
        (one_pool(replica=2), "replica"),
        (one_pool(replicas=-1), "replicas"),
        (one_pool(devices=0.5), "devices"),
        (one_pool(resourceName="gpu"), "resourceName"),
        (one_pool(backend="ascend"), "resourceName"),
        (one_pool(env={"SLOTSERVE_PORT": 9000}), "SLOTSERVE_PORT"),
        (one_pool(env={"SLOTSERVE_SSL_CERTFILE": "/tls/tls.crt"}), "ingress.tlsSecretName"),
        (one_pool(podLabels={"slotserve/pool": "b"}), "slotserve/pool"),
        (one_pool(podAnnotations={"count": 1}), "podAnnotations"),
        (one_pool(maxSurge=0), "maxUnavailable"),
        (one_pool(autoscaling={"enabled": True}), "prometheusAddress"),
        (one_pool(autoscaling={"minReplicas": 0}), "minReplicas"),
        (
            {
                **one_pool(autoscaling={"enabled": True, "minReplicas": 9}),
                "monitoring": {"prometheusAddress": "http://p"},
            },
            "maxReplicas",
        ),
    ],
)
def test_bad_values_are_refused_by_name(values, named):
    done = helm("template", "llm", CHART, values=values)
    assert done.returncode != 0
    assert named in done.stderr


def test_a_pool_overrides_the_defaults_even_with_zero_or_false():
    defaults = {"verify": True, "replicas": 3, "env": {"A": 1, "B": "x"}}
    pools = [{**POOL, "verify": False, "replicas": 0, "env": {"A": 2_000_000}}, {**POOL, "name": "b"}]
    objects = render(values={"poolDefaults": defaults, "pools": pools})
    for name, replicas, gated, value in (("llm-a", 0, False, "2000000"), ("llm-b", 3, True, "1")):
        pod = pod_of(objects, name)["spec"]
        assert objects["Deployment", name]["spec"]["replicas"] == replicas
        assert ("initContainers" in pod) == gated
        assert variables(pod["containers"][0]).items() >= {"A": value, "B": "x"}.items()


def test_a_pool_names_its_scheduler_and_adds_to_its_pods_metadata():
    volcano = {
        "schedulerName": "volcano",
        "podLabels": {"ring-controller.atlas": "ascend-910b"},
        "podAnnotations": {"scheduling.volcano.sh/queue-name": "llm", "prometheus.io/scrape": "false"},
    }
    objects = render(values={"pools": [{**POOL, **volcano}, {**POOL, "name": "b"}]})
    pod = pod_of(objects, "llm-a")
    selector = objects["Deployment", "llm-a"]["spec"]["selector"]["matchLabels"]
    assert pod["spec"]["schedulerName"] == "volcano"
    assert "ring-controller.atlas" not in selector  # a selector cannot change in an upgrade
    assert pod["metadata"]["labels"] == selector | volcano["podLabels"]
    assert pod["metadata"]["annotations"] == {"prometheus.io/port": "8000", **volcano["podAnnotations"]}

    plain = pod_of(objects, "llm-b")
    assert "schedulerName" not in plain["spec"]
    assert plain["metadata"]["annotations"] == {"prometheus.io/port": "8000", "prometheus.io/scrape": "true"}


def test_each_pool_has_its_device_its_key_and_time_to_drain(mixed):
    known = {f"SLOTSERVE_{setting.name.upper()}" for setting in fields(ServeSettings)}
    for name, device in (("nvidia", {"nvidia.com/gpu": 1}), ("ascend", {"huawei.com/Ascend910": 1}), ("cpu", {})):
        pod = pod_of(mixed, f"llm-{name}")["spec"]
        for container in (*pod.get("initContainers", ()), *pod["containers"]):
            assert {key: count for key, count in container["resources"]["limits"].items() if "/" in key} == device
            assert {one["name"] for one in container["env"]} <= known
            (key,) = (one for one in container["env"] if one["name"] == "SLOTSERVE_API_KEY")
            assert key["valueFrom"]["secretKeyRef"] == {"name": "llm-key", "key": "api-key"}
        given = variables(pod["containers"][0])
        needed = int(given["SLOTSERVE_SHUTDOWN_DELAY"]) + int(given["SLOTSERVE_DRAIN_TIMEOUT"])
        assert pod["terminationGracePeriodSeconds"] > needed
        assert ("PodDisruptionBudget", f"llm-{name}") in mixed


def test_keda_alone_sets_the_replicas_of_a_pool_that_scales(mixed):
    assert [name for kind, name in mixed if kind == "ScaledObject"] == ["llm-nvidia"]
    assert "replicas" not in mixed["Deployment", "llm-nvidia"]["spec"]


def test_scaling_reports_workers_that_are_not_scraped(mixed):
    assert mixed["ScaledObject", "llm-nvidia"]["spec"]["triggers"][0]["metadata"]["ignoreNullValues"] == "false"
    assert "release" in mixed["PodMonitor", "llm"]["metadata"]["labels"]


async def test_prometheus_answers_every_query_of_keda_and_the_dashboard(mixed, tiny_model, tmp_path):
    dashboard = json.loads(mixed["ConfigMap", "llm-dashboard"]["data"]["slotserve.json"])
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    queries = [query.replace("$model", ".*").replace("$__rate_interval", "1m") for query in queries]
    scaling = mixed["ScaledObject", "llm-nvidia"]["spec"]["triggers"][0]["metadata"]["query"]
    # The operator adds the namespace, and copies these labels from the pod.
    copied, labels = (
        mixed["PodMonitor", "llm"]["spec"]["podTargetLabels"],
        pod_of(mixed, "llm-nvidia")["metadata"]["labels"],
    )
    labels = {"namespace": "models", **{name.replace(".", "_").replace("/", "_"): labels[name] for name in copied}}
    address, config = f"127.0.0.1:{free_port()}", tmp_path / "prometheus.yaml"

    def answer(query):
        status, body = get(f"http://{address}/api/v1/query?{urlencode({'query': query})}")
        assert status != 400, body
        return json.loads(body)["data"]["result"] if status == 200 else []

    with server_process(tiny_model, "--backend", "cpu", "--kv-cache-tokens", 1024) as server:
        async with connect(server.url) as api:
            await api.post(COMPLETIONS, prompt="Hello")
        target = {"targets": [server.url.removeprefix("http://")], "labels": labels}
        job = {"job_name": "workers", "scrape_interval": "1s", "static_configs": [target]}
        config.write_text(json.dumps({"scrape_configs": [job]}))
        flags = (f"--config.file={config}", f"--storage.tsdb.path={tmp_path}/data", f"--web.listen-address={address}")
        with background("prometheus", *flags) as prometheus:
            wait_until(lambda: all(map(answer, [scaling, *queries])), explain=lambda: prometheus.log)
            assert len(answer(scaling)) == 1
            assert {series["metric"]["backend"] for query in queries for series in answer(query)} == {"cpu"}


def test_compose_reads_its_file_with_every_profile():
    command = ["docker-compose", f"--file={ROOT}/deploy/compose.yaml", "--profile=*", "config", "--format=json"]
    env = environment({"WORKERS": "http://cpu:8000 http://torch:8000", "SLOTSERVE_API_KEY": "key", "HF_TOKEN": ""})
    services = json.loads(subprocess.run(command, env=env, capture_output=True, check=True).stdout)["services"]
    assert services.pop("router")["command"][:3] == ["--worker-urls", "http://cpu:8000", "http://torch:8000"]
    assert {service["environment"]["SLOTSERVE_API_KEY"] for service in services.values()} == {"key"}
