"""A real kube-apiserver with RBAC, on loopback. No kubelet runs, so the tests start workers and report their pods."""

import json
import secrets
import subprocess
from contextlib import ExitStack

import pytest

from tests.deploy.chart import MIXED_FLEET, helm, pod_of, render, variables
from tests.deploy.fleet import AUTHORIZED, CHART, KEY, background, free_port, get, router_process, wait_until
from tests.support.http import CHAT, HI, connect
from tests.support.processes import server_process

# KEDA and the Prometheus operator define their own kinds, which a bare API server lacks.
VALUES = ("--set=pools[0].autoscaling.enabled=false", "--set=monitoring.podMonitor=false")
VALUES = (f"--values={MIXED_FLEET}", *VALUES, "--set=ingress.host=llm.example.com,ingress.tlsSecretName=tls")


class Cluster:
    def __init__(self, folder, port, token):
        self.folder, self.port = folder, port
        self.admin = self.config_for("admin", token)

    def config_for(self, name, token):
        server = {"server": f"https://127.0.0.1:{self.port}", "certificate-authority": f"{self.folder}/apiserver.crt"}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": name, "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": name, "namespace": "models"}}],
            "current-context": "test",
        }
        (self.folder / name).write_text(json.dumps(config))
        return self.folder / name

    def kubectl(self, *arguments, config=None, body=None, check=True):
        command = ["kubectl", f"--kubeconfig={config or self.admin}", f"--cache-dir={self.folder}/cache", *arguments]
        done = subprocess.run(command, input=json.dumps(body), capture_output=True, text=True, timeout=120)
        assert not (check and done.returncode), done.stderr
        return done

    def create_pod(self, name, template, *flags, check=True):
        pod = {"apiVersion": "v1", "kind": "Pod", **template, "metadata": {**template["metadata"], "name": name}}
        return self.kubectl("create", "--filename=-", *flags, body=pod, check=check)

    def report(self, name, address, *, ready):
        status = {"phase": "Running", "podIP": address, "podIPs": [{"ip": address}]}
        status["conditions"] = [{"type": "Ready", "status": str(ready)}]
        self.kubectl("patch", "pod", name, "--subresource=status", "--type=merge", "-p", json.dumps({"status": status}))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder, token = tmp_path_factory.mktemp("cluster"), secrets.token_hex(16)
    store, peer, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", folder / "accounts.key", "2048"], check=True, capture_output=True)
    etcd = [f"--data-dir={folder}/etcd", f"--listen-client-urls={store}", f"--advertise-client-urls={store}"]
    etcd += [f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}", f"--initial-cluster=default={peer}"]
    flags = {
        "etcd-servers": store,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "secure-port": port,
        "cert-dir": folder,
        "endpoint-reconciler-type": "none",
        "authorization-mode": "RBAC",
        "token-auth-file": folder / "tokens",
        "service-account-issuer": f"https://127.0.0.1:{port}",
        "service-account-key-file": folder / "accounts.key",
        "service-account-signing-key-file": folder / "accounts.key",
        "service-cluster-ip-range": "10.0.0.0/24",
    }
    with background("etcd", *etcd), background("kube-apiserver", *(f"--{a}={b}" for a, b in flags.items())) as server:
        cluster = Cluster(folder, port, token)
        wait_until(lambda: not cluster.kubectl("get", "--raw=/readyz", check=False).returncode, 180, lambda: server.log)
        cluster.kubectl("create", "namespace", "models")
        cluster.kubectl("label", "namespace", "models", "pod-security.kubernetes.io/enforce=restricted")
        cluster.kubectl("create", "serviceaccount", "default")  # a controller's job
        done = helm("install", "llm", CHART, f"--kubeconfig={cluster.admin}", "--namespace=models", *VALUES)
        assert done.returncode == 0, done.stderr
        yield cluster


@pytest.fixture(scope="module")
def objects():
    return render(*VALUES)


@pytest.fixture(scope="module")
def router_config(cluster, objects):
    account = pod_of(objects, "llm-router")["spec"]["serviceAccountName"]
    return cluster.config_for("router", cluster.kubectl("create", "token", account).stdout.strip())


def test_the_api_server_accepts_every_field(cluster, objects):
    def apply(items):
        flags = ("--filename=-", "--dry-run=server", "--validate=strict")
        return cluster.kubectl("apply", *flags, body={"apiVersion": "v1", "kind": "List", "items": items}, check=False)

    for rendered in (objects, render(release="defaults")):
        done = apply(list(rendered.values()))
        assert done.returncode == 0, done.stderr
        assert done.stdout.count("(server dry run)") == len(rendered)
    deployment = objects["Deployment", "llm-cpu"]
    assert "replicaz" in apply([{**deployment, "spec": {**deployment["spec"], "replicaz": 1}}]).stderr


def test_every_pod_meets_the_restricted_security_standard(cluster, objects):
    for name in ("nvidia", "ascend", "cpu", "router"):
        cluster.create_pod(name, pod_of(objects, f"llm-{name}"), "--dry-run=server")
    pod = pod_of(objects, "llm-cpu")
    lax = {**pod, "spec": {**pod["spec"], "securityContext": {}}}
    assert "PodSecurity" in cluster.create_pod("lax", lax, "--dry-run=server", check=False).stderr


def test_the_router_may_only_watch_pods_in_its_namespace(cluster, router_config):
    def may(*action):
        return cluster.kubectl("auth", "can-i", *action, config=router_config, check=False).stdout.strip()

    assert may("watch", "pods") == "yes"
    for action in ("get secrets", "list secrets", "delete pods", "create pods", "list pods --namespace=default"):
        assert may(*action.split()) == "no", action


async def test_the_router_follows_the_ready_pods_of_its_own_release(cluster, objects, router_config, tiny_model):
    port = free_port()
    pods = {
        "first": ("127.0.0.1", pod_of(objects, "llm-cpu")),
        "second": ("127.0.0.2", pod_of(objects, "llm-ascend")),
        "foreign": ("127.0.0.3", pod_of(render(*VALUES, release="other"), "other-cpu")),
    }
    with ExitStack() as stack:
        for name, (address, pod) in pods.items():
            env = {**variables(pod["spec"]["containers"][0]), "SLOTSERVE_API_KEY": KEY}
            flags = ("--backend=cpu", "--host", address, "--port", port, "--max-model-len=512", "--shutdown-delay=0")
            stack.enter_context(server_process(tiny_model, *flags, "--kv-cache-tokens=1024", env=env))
            cluster.create_pod(name, pod)
            cluster.report(name, address, ready=name == "foreign")
        flags = (*pod_of(objects, "llm-router")["spec"]["containers"][0]["args"], f"--service-discovery-port={port}")
        router = stack.enter_context(router_process(*flags, env={"KUBECONFIG": router_config}))

        def expect(*names):
            urls = {f"http://{pods[name][0]}:{port}" for name in names}
            wait_until(
                lambda: set(json.loads(get(f"{router.url}/list_workers")[1])["urls"]) == urls, 30, lambda: router.log
            )

        assert get(f"{router.url}/readiness")[0] == 503
        cluster.report("first", pods["first"][0], ready=True)
        expect("first")
        assert get(f"{router.url}/readiness")[0] == 200
        cluster.report("second", pods["second"][0], ready=True)
        expect("first", "second")
        # As on a node, the pod lingers while it drains.
        cluster.kubectl(
            "patch", "pod", "first", "--patch", json.dumps({"metadata": {"finalizers": ["example.com/hold"]}})
        )
        cluster.kubectl("delete", "pod", "first", "--wait=false")
        expect("second")
        async with connect(router.url) as api:
            reply = await api.post(CHAT, headers=AUTHORIZED, model="Qwen/Qwen3-8B", messages=HI, max_tokens=2)
        assert reply["usage"]["completion_tokens"] == 2
