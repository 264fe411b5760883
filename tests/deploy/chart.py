"""Helm, on the chart."""

import json
import subprocess

import yaml

from tests.deploy.fleet import CHART
from tests.support.processes import ROOT

MIXED_FLEET = ROOT / "deploy/mixed-fleet.yaml"
POOL = {"name": "a", "backend": "cpu", "image": "slotserve:cpu"}
RELAY = {"relay": {"image": "slotserve:cpu"}}
PREFILL, DECODE = ({**POOL, "name": role, "role": role} for role in ("prefill", "decode"))
SPLIT = {"pools": [PREFILL, DECODE], "kvTransfer": {"secretName": "llm-peers"}}
KEYED = {"apiKey": {"secretName": "llm-key"}}


def helm(*arguments, values=None):
    command = ["helm", *map(str, arguments), "--values=-"]
    return subprocess.run(command, input=json.dumps(values or {}), capture_output=True, text=True, timeout=120)


def render(*flags, values=None, release="llm"):
    """The objects, by kind and name."""
    done = helm("template", release, CHART, "--namespace=models", *flags, values=values)
    assert done.returncode == 0, done.stderr
    return {(one["kind"], one["metadata"]["name"]): one for one in yaml.safe_load_all(done.stdout) if one}


def pod_of(objects, deployment):
    return objects["Deployment", deployment]["spec"]["template"]


def container_of(objects, deployment):
    return pod_of(objects, deployment)["spec"]["containers"][0]


def selected(objects, labels):
    """The Deployments whose pods have these labels."""
    names = (name for kind, name in objects if kind == "Deployment")
    return {name for name in names if labels.items() <= pod_of(objects, name)["metadata"]["labels"].items()}


def variables(container):
    return {one["name"]: one["value"] for one in container["env"] if "value" in one}
