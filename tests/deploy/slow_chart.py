"""The chart, under the programs that read it."""

import json
from dataclasses import fields
from urllib.parse import urlencode, urlsplit

import pytest

from slotserve.server import ServeSettings
from tests.deploy.chart import (
    DECODE,
    KEYED,
    MIXED_FLEET,
    POOL,
    PREFILL,
    RELAY,
    SPLIT,
    container_of,
    helm,
    pod_of,
    render,
    selected,
    variables,
)
from tests.deploy.fleet import CHART, background, get, wait_until
from tests.deploy.programs import Programs
from tests.support.http import COMPLETIONS, connect
from tests.support.ports import free_port

STANDBY = {"relay": {**RELAY["relay"], "standby": True}}
GUARDED = {"networkPolicy": {"enabled": True}}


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
        ({"relay": {"enabled": True}}, "enabled"),
        ({"relay": {"image": "a", "replicas": 0}}, "replicas"),
        ({"relay": {"image": "a", "env": {"SLOTSERVE_UPSTREAM": "http://b"}}}, "SLOTSERVE_UPSTREAM"),
        ({**RELAY, **one_pool(name="relay")}, "cannot be called relay"),
        ({"targetItlMs": 50}, "targetItlMs needs the relay"),
        ({**RELAY, "targetItlMs": -1}, "targetItlMs"),
        (one_pool(env={"SLOTSERVE_TARGET_ITL_MS": 50}), "SLOTSERVE_TARGET_ITL_MS"),
        (one_pool(role="both"), "role"),
        (one_pool(podLabels={"slotserve/role": "decode"}), "slotserve/role"),
        ({**SPLIT, "pools": [PREFILL]}, "no pool has the role decode"),
        ({**SPLIT, "pools": [DECODE]}, "no pool has the role prefill"),
        ({**SPLIT, "pools": [PREFILL, DECODE, POOL]}, "pool a would get no requests"),
        ({**SPLIT, "pools": [{**PREFILL, "backend": "trtllm", "resourceName": "a.com/b"}, DECODE]}, "trtllm keeps"),
        ({**SPLIT, "kvTransfer": {}}, "set kvTransfer.secretName"),
        ({**SPLIT, "poolDefaults": {"env": {"SLOTSERVE_KV_TRANSFER_SECRET": "a"}}}, "remove it from env"),
        ({**SPLIT, **KEYED}, "set relay.image"),
        ({**SPLIT, **KEYED, **STANDBY}, "relay.standby"),
        ({**GUARDED, "monitoring": {"podMonitor": True}}, "networkPolicy.metricsFrom"),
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
        assert given["SLOTSERVE_TARGET_ITL_MS"] == "50"
        assert ("PodDisruptionBudget", f"llm-{name}") in mixed


@pytest.mark.parametrize(
    ("values", "front", "delay"), [({}, "router", 10), (STANDBY, "router", 10), (RELAY, "relay", 0)]
)
def test_clients_reach_the_relay_if_there_is_one_and_then_workers_stop_with_no_delay(values, front, delay):
    pools = [POOL, {**POOL, "name": "b", "shutdownDelaySeconds": 3}]
    objects = render(values={**values, "pools": pools, "ingress": {"host": "llm.example.com"}})
    (path,) = objects["Ingress", "llm"]["spec"]["rules"][0]["http"]["paths"]
    service = objects["Service", path["backend"]["service"]["name"]]
    assert selected(objects, service["spec"]["selector"]) == {f"llm-{front}"}
    delays = [variables(container_of(objects, name))["SLOTSERVE_SHUTDOWN_DELAY"] for name in ("llm-a", "llm-b")]
    assert delays == [str(delay), "3"]


def test_the_relay_has_the_routers_address_the_key_and_time_to_drain():
    objects = render(values={**RELAY, **KEYED, "service": {"port": 80}, "monitoring": {"podMonitor": True}})
    relay = container_of(objects, "llm-relay")
    given = variables(relay)
    upstream = urlsplit(given["SLOTSERVE_UPSTREAM"])
    service = objects["Service", upstream.hostname]["spec"]
    assert (selected(objects, service["selector"]), service["ports"][0]["port"]) == ({"llm-router"}, upstream.port)
    (key,) = (one for one in container_of(objects, "llm-cpu")["env"] if one["name"] == "SLOTSERVE_API_KEY")
    assert key in relay["env"]
    needed = int(given["SLOTSERVE_SHUTDOWN_DELAY"]) + int(given["SLOTSERVE_DRAIN_TIMEOUT"])
    assert pod_of(objects, "llm-relay")["spec"]["terminationGracePeriodSeconds"] > needed
    for kind in ("PodDisruptionBudget", "PodMonitor"):
        assert selected(objects, objects[kind, "llm-relay"]["spec"]["selector"]["matchLabels"]) == {"llm-relay"}


def test_without_a_relay_a_pool_may_still_have_its_name():
    assert container_of(render(values=one_pool(name="relay")), "llm-relay")["args"] == ["serve"]


ENGINE = {**POOL, "name": "engine", "backend": "trtllm", "resourceName": "nvidia.com/gpu"}
SILENT = {**POOL, "name": "silent", "env": {"SLOTSERVE_KV_EVENTS_CONFIG": ""}}


@pytest.mark.parametrize(
    ("values", "flags", "publishers"),
    [
        (one_pool(), {}, set()),
        ({"pools": [POOL, ENGINE, SILENT]}, {"policy": "kv_aware"}, {"llm-a"}),
        (SPLIT, {"policy": "kv_aware"}, {"llm-prefill"}),
        (SPLIT, {"prefill-policy": "kv_aware"}, {"llm-prefill"}),
        (SPLIT, {"policy": "kv_aware", "prefill-policy": "round_robin"}, set()),
    ],
)
def test_workers_publish_kv_events_only_where_the_router_listens(values, flags, publishers):
    objects = render(values={**values, "router": {"flags": flags}})
    workers = selected(objects, {"app.kubernetes.io/component": "worker"})
    found = {name for name in workers if variables(container_of(objects, name)).get("SLOTSERVE_KV_EVENTS_CONFIG")}
    assert found == publishers


def callers(objects, deployment, port):
    """Who may connect, by the rules of Kubernetes' network policies."""
    policies = [one["spec"] for (kind, _), one in objects.items() if kind == "NetworkPolicy"]
    policies = [one for one in policies if deployment in selected(objects, one["podSelector"]["matchLabels"])]
    rules = [
        rule for one in policies for rule in one["ingress"] if {"port": port} in rule.get("ports", [{"port": port}])
    ]
    if not policies or not all(rule.get("from") for rule in rules):
        return {"anyone"}
    found = set()
    for peer in (peer for rule in rules for peer in rule["from"]):
        found |= {"scraper"} if "namespaceSelector" in peer else selected(objects, peer["podSelector"]["matchLabels"])
    return found


def test_the_network_policy_admits_only_the_callers_that_each_port_needs():
    scrapers = [{"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "monitoring"}}}]
    objects = render(values={**RELAY, **SPLIT, "networkPolicy": {"enabled": True, "metricsFrom": scrapers}})
    assert callers(objects, "llm-relay", 8000) == {"anyone"}
    assert callers(objects, "llm-router", 8000) == {"llm-relay"}
    assert callers(objects, "llm-router", 29000) == {"scraper"}
    assert callers(objects, "llm-prefill", 8000) == {"llm-router", "llm-prefill", "llm-decode", "scraper"}
    assert callers(objects, "llm-prefill", 5557) == {"llm-router"}

    objects = render(values={**GUARDED, **STANDBY})
    assert callers(objects, "llm-router", 8000) == {"anyone"}
    assert callers(objects, "llm-cpu", 8000) == {"llm-router"}
    assert callers(render(values=RELAY), "llm-cpu", 8000) == {"anyone"}


def test_keda_alone_sets_the_replicas_of_a_pool_that_scales(mixed):
    assert [name for kind, name in mixed if kind == "ScaledObject"] == ["llm-nvidia"]
    assert "replicas" not in mixed["Deployment", "llm-nvidia"]["spec"]


def test_scaling_reports_workers_that_are_not_scraped(mixed):
    assert mixed["ScaledObject", "llm-nvidia"]["spec"]["triggers"][0]["metadata"]["ignoreNullValues"] == "false"
    assert "release" in mixed["PodMonitor", "llm"]["metadata"]["labels"]


async def test_prometheus_answers_every_query_of_keda_and_the_dashboard(mixed, tmp_path):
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

    with Programs(tmp_path / "model") as programs:
        worker, relay = programs.with_every_metric()
        async with connect(relay.url) as api:
            await api.post(COMPLETIONS, prompt="Hello")
        targets = [
            {"targets": [urlsplit(worker.url).netloc], "labels": labels},
            {"targets": [urlsplit(relay.url).netloc]},
        ]
        job = {"job_name": "fleet", "scrape_interval": "1s", "static_configs": targets}
        config.write_text(json.dumps({"scrape_configs": [job]}))
        flags = (f"--config.file={config}", f"--storage.tsdb.path={tmp_path}/data", f"--web.listen-address={address}")
        with background("prometheus", *flags) as prometheus:
            wait_until(lambda: all(map(answer, [scaling, *queries])), explain=lambda: prometheus.log)
            assert len(answer(scaling)) == 1
            by_backend = [query for query in queries if "slotserve:relay_" not in query]
            assert {series["metric"]["backend"] for query in by_backend for series in answer(query)} == {"cpu"}
