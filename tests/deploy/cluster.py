"""A real kube-apiserver with RBAC, on loopback. No kubelet runs, so tests start the programs and report their pods."""

import base64
import json
import secrets
import subprocess
from contextlib import contextmanager

from tests.deploy.chart import helm, variables
from tests.deploy.fleet import background, wait_until
from tests.support.ports import free_port

# KEDA and the Prometheus operator define their own kinds, which a bare API server lacks.
WITHOUT_OPERATORS = "--set=pools[0].autoscaling.enabled=false,monitoring.podMonitor=false"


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

    def helm(self, *arguments, values=None):
        return helm(*arguments, f"--kubeconfig={self.admin}", "--namespace=models", values=values)

    def install(self, release, chart, *flags, values=None):
        """Installs or upgrades. Gives the release's Deployments and Services as the server holds them."""
        done = self.helm("upgrade", "--install", release, chart, *flags, values=values)
        assert done.returncode == 0, done.stderr
        found = self.kubectl(
            "get", "deployments,services", f"--selector=app.kubernetes.io/instance={release}", "-ojson"
        )
        return {(one["kind"], one["metadata"]["name"]): one for one in json.loads(found.stdout)["items"]}

    def config_of(self, pod):
        """With the rights of this pod's account."""
        account = pod["spec"]["serviceAccountName"]
        return self.config_for(account, self.kubectl("create", "token", account).stdout.strip())

    def environment_of(self, container):
        """The variables that a kubelet would give it."""
        found = variables(container)
        for one in container["env"]:
            if source := one.get("valueFrom", {}).get("secretKeyRef"):
                secret = json.loads(self.kubectl("get", "secret", source["name"], "-ojson").stdout)
                found[one["name"]] = base64.b64decode(secret["data"][source["key"]]).decode()
        return found


@contextmanager
def running_cluster(folder):
    """Its namespace, `models`, enforces the restricted pod security standard."""
    token = secrets.token_hex(16)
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
        yield cluster
