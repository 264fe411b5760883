"""vllm-router's kv_aware policy, fed by the events of two workers whose blocks differ in size."""

import itertools
import json
import random
import urllib.error
import urllib.request
from contextlib import ExitStack, contextmanager

import pytest

from tests.deploy.fleet import AUTHORIZED, KEY, get, router_process, samples, wait_until
from tests.support.ports import free_port
from tests.support.processes import server_process

seeds = itertools.count()


def fresh_prompt():
    return random.Random(next(seeds)).choices(range(10, 900), k=200)


def cached_tokens(url, prompt, max_tokens=1):
    route, field = ("chat/completions", "messages") if isinstance(prompt[0], dict) else ("completions", "prompt")
    body = json.dumps({"model": "tiny", field: prompt, "max_tokens": max_tokens}).encode()
    request = urllib.request.Request(f"{url}/v1/{route}", body, {**AUTHORIZED, "Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=60) as response:
        return json.load(response)["usage"]["prompt_tokens_details"]["cached_tokens"]


class Workers(ExitStack):
    """The first has blocks of 32 and a host tier. The second has blocks of 16."""

    FLAGS = (("--kv-offloading-size", 0.1, "--threads", 1), ("--backend-option", "isa=numpy"))

    def __init__(self, model):
        super().__init__()
        self.model = model
        self.ports = [[free_port() for _ in range(3)] for _ in self.FLAGS]
        self.urls = [f"http://127.0.0.1:{ports[0]}" for ports in self.ports]
        self.processes = {}

    def start(self, number):
        port, events, replay = self.ports[number]
        config = {"endpoint": f"tcp://127.0.0.1:{events}", "replay_endpoint": f"tcp://127.0.0.1:{replay}"}
        flags = ("--kv-events-config", json.dumps(config), "--kv-events-config.enable_kv_cache_events=true")
        flags += ("--backend", "cpu", "--kv-cache-tokens", 1024, "--port", port, *self.FLAGS[number])
        process = server_process(self.model, "--served-model-name", "tiny", *flags, env={"SLOTSERVE_API_KEY": KEY})
        self.processes[number] = self.enter_context(process)


@pytest.fixture(scope="module")
def workers(plain_model):
    with Workers(plain_model) as workers:
        workers.start(0)
        workers.start(1)
        yield workers


@contextmanager
def router_for(workers, *flags):
    with router_process("--policy=kv_aware", *flags, "--worker-urls", *workers.urls) as router:
        port = next(word for word in router.process.args if word.startswith("--prometheus-port=")).partition("=")[2]
        router.metrics_url = f"http://127.0.0.1:{port}"
        wait_until(lambda: get(f"{router.url}/readiness")[0] == 200, explain=lambda: router.log)
        yield router


def is_indexed(router, prompt):
    """Whether the router finds the prompt on some worker. That refuses the request, and so caches nothing."""

    def hits():
        lookups = (
            one for one in samples(router.metrics_url) if one.name.startswith("vllm_router_kv_placement_lookups")
        )
        return sum(one.value for one in lookups if one.labels["result"] == "hit")

    before = hits()
    with pytest.raises(urllib.error.HTTPError, match="400"):
        cached_tokens(router.url, prompt, max_tokens=10**6)
    return hits() > before


def warm(url, router):
    """A prompt that the worker has cached, once the router has heard of it, and so of all before it."""
    prompt = fresh_prompt()
    assert cached_tokens(url, prompt) == 0
    wait_until(lambda: is_indexed(router, prompt), explain=lambda: router.log)
    return prompt


def fixed_sources(workers):
    flags = ["--kv-event-model=tiny"]
    for url, (_, events, replay) in zip(workers.urls, workers.ports, strict=True):
        flags += [f"--kv-event-source={url}=tcp://127.0.0.1:{events}"]
        flags += [f"--kv-event-replay-source={url}=tcp://127.0.0.1:{replay}"]
    return flags


@pytest.mark.parametrize("flags", [lambda workers: [], fixed_sources], ids=["discovered", "fixed"])
def test_a_request_goes_to_the_worker_that_has_its_prefix(workers, flags):
    before_it_started = [fresh_prompt() for _ in workers.urls]
    for url, prompt in zip(workers.urls, before_it_started, strict=True):
        cached_tokens(url, prompt)
    with router_for(workers, *flags(workers)) as router:
        prompts = before_it_started + [warm(url, router) for url in workers.urls]
        for ending, prompt in itertools.product(range(10, 14), prompts):
            assert cached_tokens(router.url, [*prompt[:192], ending]) == 192
        assert "differs from first-seen" not in router.log


@pytest.fixture(scope="module")
def router(workers):
    with router_for(workers) as router:
        yield router


def test_so_does_a_chat(workers, router):
    for url, word in itertools.product(workers.urls, ("one", "two", "six")):
        chat = [{"role": "user", "content": f"{word} {url} " * 4}]
        cached_tokens(url, chat)
        warm(url, router)
        assert cached_tokens(router.url, chat) >= 64


def test_an_evicted_prefix_is_forgotten_unless_the_host_has_it(workers, router):
    kept, lost = (warm(url, router) for url in workers.urls)
    for url in workers.urls * 6:
        warm(url, router)
    assert not is_indexed(router, lost)
    assert is_indexed(router, kept)
    assert cached_tokens(router.url, kept) == 192


def test_a_restarted_worker_is_taken_to_have_nothing(workers, router):
    old = warm(workers.urls[1], router)
    workers.processes[1].process.kill()
    workers.processes[1].process.wait()
    workers.start(1)
    wait_until(lambda: not is_indexed(router, old), explain=lambda: router.log)
    new = warm(workers.urls[1], router)
    assert not is_indexed(router, old)
    assert cached_tokens(router.url, new) == 192
