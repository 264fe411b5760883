"""The compose file as Compose reads it, and the programs that its containers would run."""

import json
import subprocess

import pytest

from tests.deploy.fleet import KEY, get, router_process, wait_until
from tests.deploy.programs import (
    Programs,
    check_every_route_needs_and_takes_the_key,
    check_the_prompt_is_computed_by_prefill_alone,
)
from tests.support.processes import ROOT, environment

UNSET = dict.fromkeys(("WORKERS", "PREFILL", "DECODE", "HF_TOKEN"), "")


def services_for(*flags, **variables):
    command = ["docker-compose", f"--file={ROOT}/deploy/compose.yaml", *flags, "config", "--format=json"]
    env = environment({**UNSET, "SLOTSERVE_API_KEY": KEY, **variables})
    return json.loads(subprocess.run(command, env=env, capture_output=True, check=True).stdout)["services"]


class Host(Programs):
    def up(self, services):
        """Starts each service, with a loopback address in place of each name."""
        started = {}

        def command_of(name):
            urls = {f"http://{service}:8000": program.url for service, program in started.items()}
            return [urls.get(word, word) for word in services[name]["command"]]

        for number, name in enumerate(sorted(services.keys() - {"router", "relay"}), 2):
            env = {**services[name]["environment"], "SLOTSERVE_SERVED_MODEL_NAME": "tiny"}
            started[name] = self.worker(f"127.0.0.{number}", ["serve"], env)
        router = started["router"] = self.enter_context(router_process(*command_of("router")))
        wait_until(lambda: get(f"{router.url}/readiness")[0] == 200, explain=lambda: router.log)
        started["relay"] = self.relay(command_of("relay"), services["relay"]["environment"])
        return started


@pytest.fixture
def host(tmp_path):
    with Host(tmp_path) as host:
        yield host


def test_compose_reads_its_file_with_every_profile():
    services = services_for("--profile=*", WORKERS="http://cpu:8000 http://torch:8000")
    assert services.pop("router")["command"][:3] == ["--worker-urls", "http://cpu:8000", "http://torch:8000"]
    assert {service["environment"]["SLOTSERVE_API_KEY"] for service in services.values()} == {KEY}


async def test_the_default_services_answer_on_every_route(host):
    started = host.up(services_for())
    assert started.keys() == {"cpu", "router", "relay"}
    await check_every_route_needs_and_takes_the_key(started["relay"].url, "tiny")


async def test_one_worker_can_prefill_for_another(host):
    roles = {"PREFILL": "http://torch:8000", "DECODE": "http://cpu:8000"}
    started = host.up(services_for("--profile=torch", **roles, SLOTSERVE_KV_TRANSFER_SECRET="sixteen-or-more-letters"))
    await check_the_prompt_is_computed_by_prefill_alone(started["relay"].url, "tiny", started["torch"], started["cpu"])
