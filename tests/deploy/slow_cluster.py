"""The chart on a real API server, and the programs that its pods would run."""

import asyncio
import json
import random
import signal
from urllib.parse import urlsplit

import pytest

from tests.deploy.chart import DECODE, KEYED, MIXED_FLEET, POOL, PREFILL, RELAY, SPLIT, container_of, pod_of, render
from tests.deploy.cluster import WITHOUT_OPERATORS, running_cluster
from tests.deploy.fleet import AUTHORIZED, CHART, KEY, get, router_process, wait_until
from tests.deploy.programs import (
    Programs,
    check_every_route_needs_and_takes_the_key,
    check_the_prompt_is_computed_by_prefill_alone,
    total,
)
from tests.support.http import CHAT, COMPLETIONS, HI, connect

VALUES = (f"--values={MIXED_FLEET}", WITHOUT_OPERATORS, "--set=ingress.host=llm.example.com,ingress.tlsSecretName=tls")
SCRAPERS = [{"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "monitoring"}}}]
GUARDED_SPLIT = {**RELAY, **SPLIT, **KEYED, "networkPolicy": {"enabled": True, "metricsFrom": SCRAPERS}}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with running_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.kubectl("create", "secret", "generic", "llm-key", f"--from-literal=api-key={KEY} another-key")
        cluster.kubectl("create", "secret", "generic", "llm-peers", "--from-literal=secret=sixteen-or-more-letters")
        cluster.install("llm", CHART, *VALUES)
        yield cluster


@pytest.fixture(scope="module")
def objects():
    return render(*VALUES)


class Node(Programs):
    """Does a kubelet's part for the pods of one release."""

    def __init__(self, cluster, folder):
        super().__init__(folder)
        self.cluster, self.pods = cluster, {}

    def start_worker(self, name, template, *, ready=True):
        (container,) = template["spec"]["containers"]
        address = f"127.0.0.{len(self.pods) + 2}"
        self.pods[name] = self.worker(address, container["args"], self.cluster.environment_of(container))
        self.cluster.create_pod(name, template)
        self.callback(self.cluster.kubectl, "delete", "pod", name, "--wait=false", "--ignore-not-found")
        self.report(name, ready=ready)
        return self.pods[name]

    def report(self, name, *, ready):
        self.cluster.report(name, urlsplit(self.pods[name].url).hostname, ready=ready)

    def start_router(self, template):
        flags = (*template["spec"]["containers"][0]["args"], f"--service-discovery-port={self.worker_port}")
        self.router = self.enter_context(router_process(*flags, env={"KUBECONFIG": self.cluster.config_of(template)}))

    def start_relay(self, container):
        env = {**self.cluster.environment_of(container), "SLOTSERVE_UPSTREAM": self.router.url}
        relay = self.relay(container["args"], env)
        for probe in ("readinessProbe", "livenessProbe"):
            assert get(relay.url + container[probe]["httpGet"]["path"])[0] == 200
        return relay

    def expect(self, *names):
        def listed():
            return set(json.loads(get(f"{self.router.url}/list_workers")[1])["urls"])

        wait_until(lambda: listed() == {self.pods[name].url for name in names}, explain=lambda: self.router.log)


@pytest.fixture
def node(cluster, tmp_path):
    with Node(cluster, tmp_path) as node:
        yield node


def test_the_api_server_accepts_every_field(cluster, objects):
    def apply(items):
        flags = ("--filename=-", "--dry-run=server", "--validate=strict")
        return cluster.kubectl("apply", *flags, body={"apiVersion": "v1", "kind": "List", "items": items}, check=False)

    for rendered in (objects, render(release="defaults"), render(release="split", values=GUARDED_SPLIT)):
        done = apply(list(rendered.values()))
        assert done.returncode == 0, done.stderr
        assert done.stdout.count("(server dry run)") == len(rendered)
    deployment = objects["Deployment", "llm-cpu"]
    assert "replicaz" in apply([{**deployment, "spec": {**deployment["spec"], "replicaz": 1}}]).stderr


def test_every_pod_meets_the_restricted_security_standard(cluster, objects):
    for name in ("nvidia", "ascend", "cpu", "router", "relay"):
        cluster.create_pod(name, pod_of(objects, f"llm-{name}"), "--dry-run=server")
    pod = pod_of(objects, "llm-cpu")
    lax = {**pod, "spec": {**pod["spec"], "securityContext": {}}}
    assert "PodSecurity" in cluster.create_pod("lax", lax, "--dry-run=server", check=False).stderr


def test_the_router_may_only_watch_pods_in_its_namespace(cluster, objects):
    config = cluster.config_of(pod_of(objects, "llm-router"))

    def may(*action):
        return cluster.kubectl("auth", "can-i", *action, config=config, check=False).stdout.strip()

    assert may("watch", "pods") == "yes"
    for action in ("get secrets", "list secrets", "delete pods", "create pods", "list pods --namespace=default"):
        assert may(*action.split()) == "no", action


async def test_the_router_follows_the_ready_pods_of_its_own_release(cluster, node, objects):
    node.start_worker("first", pod_of(objects, "llm-cpu"), ready=False)
    node.start_worker("second", pod_of(objects, "llm-ascend"), ready=False)
    node.start_worker("foreign", pod_of(render(*VALUES, release="other"), "other-cpu"))
    node.start_router(pod_of(objects, "llm-router"))

    assert get(f"{node.router.url}/readiness")[0] == 503
    node.report("first", ready=True)
    node.expect("first")
    assert get(f"{node.router.url}/readiness")[0] == 200
    node.report("second", ready=True)
    node.expect("first", "second")
    # As on a node, the pod lingers while it drains.
    cluster.kubectl("patch", "pod", "first", "--patch", json.dumps({"metadata": {"finalizers": ["example.com/hold"]}}))
    cluster.kubectl("delete", "pod", "first", "--wait=false")
    node.expect("second")
    async with connect(node.router.url) as api:
        reply = await api.post(CHAT, headers=AUTHORIZED, model="Qwen/Qwen3-8B", messages=HI, max_tokens=2)
    assert reply["usage"]["completion_tokens"] == 2


async def test_a_stream_outlives_its_workers_pod_and_the_relay_drains(cluster, node):
    objects = cluster.install("moving", CHART, values={**RELAY, **KEYED, "model": "tiny"})
    old = node.start_worker("old", pod_of(objects, "moving-cpu"))
    new = node.start_worker("new", pod_of(objects, "moving-cpu"), ready=False)
    node.start_router(pod_of(objects, "moving-router"))
    node.expect("old")
    relay = node.start_relay(container_of(objects, "moving-relay"))
    await check_every_route_needs_and_takes_the_key(relay.url, "tiny")

    body = {"prompt": "Hi", "max_tokens": 4000, "ignore_eos": True, "seed": 1}
    async with connect(relay.url) as api:
        response = await api.session.post(COMPLETIONS, json={**body, "stream": True}, headers=AUTHORIZED)
        start = await response.content.readline()
        old.process.send_signal(signal.SIGSTOP)  # so that it cannot finish while the router learns of the other
        old.process.terminate()
        node.report("new", ready=True)
        cluster.kubectl("delete", "pod", "old")
        node.expect("new")
        old.process.send_signal(signal.SIGCONT)
        relay.process.terminate()
        *events, done = (start + await response.content.read()).decode().strip().split("\n\n")
    assert done == "data: [DONE]"
    assert (old.process.wait(60), relay.process.wait(60)) == (0, 0)
    assert 0 < total(new, "vllm:generation_tokens_total") < body["max_tokens"]
    chunks = [json.loads(event.removeprefix("data: ")) for event in events if event.startswith("data: ")]
    async with connect(new.url) as api:
        whole = await api.post(COMPLETIONS, headers=AUTHORIZED, **body)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == whole["choices"][0]["text"]


async def test_pools_take_roles_in_an_upgrade_and_the_router_finds_each(cluster, node):
    values = {**GUARDED_SPLIT, "model": "tiny"}
    cluster.install("roles", CHART, values={**values, "pools": [{**pool, "role": ""} for pool in (PREFILL, DECODE)]})
    objects = cluster.install("roles", CHART, values=values)
    prefill, decode = (node.start_worker(role, pod_of(objects, f"roles-{role}")) for role in ("prefill", "decode"))
    node.start_router(pod_of(objects, "roles-router"))
    node.expect("prefill", "decode")
    assert get(f"{node.router.url}/readiness")[0] == 200
    relay = node.start_relay(container_of(objects, "roles-relay"))
    await check_the_prompt_is_computed_by_prefill_alone(relay.url, "tiny", prefill, decode)
    await check_every_route_needs_and_takes_the_key(relay.url, "tiny")


async def test_with_kv_aware_the_router_learns_what_each_pod_has_cached(cluster, node):
    values = {**KEYED, "model": "tiny", "pools": [POOL], "router": {"flags": {"policy": "kv_aware"}}}
    objects = cluster.install("aware", CHART, values=values)
    workers = [node.start_worker(name, pod_of(objects, "aware-a")) for name in ("left", "right")]
    node.start_router(pod_of(objects, "aware-router"))
    node.expect("left", "right")
    choose = random.Random(0).choice

    async def follows(worker, first):
        """The prompt goes straight to the worker, so only its events can tell the router."""
        body = {"model": "tiny", "prompt": [first, *range(200)], "max_tokens": 1}
        async with connect(worker.url) as direct, connect(node.router.url) as routed:
            await direct.post(COMPLETIONS, headers=AUTHORIZED, **body)
            await asyncio.sleep(0.2)
            reply = await routed.post(COMPLETIONS, headers=AUTHORIZED, **body)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

    # Events take a moment, so a miss starts the count again. Chance would give this many in a row once in 10,000 runs.
    run = 0
    for first in range(200):
        run = run + 1 if await follows(choose(workers), first) else 0
        if run == 20:
            break
    assert run == 20, node.router.log
