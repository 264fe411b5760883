"""What a framework's device would refuse costs no download either, and ranks agree on the commit."""

import pytest
import torch

from slotserve.backends.paddle import PaddleBackend
from slotserve.backends.torch import TorchBackend
from slotserve.backends.torch.options import TorchOptions
from tests.backends.torch.parallel.helpers import on_cpu
from tests.backends.torch.parallel.test_lifecycle import FLAGS, second_host, torchrun
from tests.support.http import COMPLETIONS, serving
from tests.support.ports import free_port
from tests.support.processes import server_process

from .repositories import NAME, configured
from .test_refusals import refusal


@pytest.mark.parametrize(
    ("backend", "settings", "said"),
    [
        (on_cpu, {"tensor_parallel_size": 4}, "does not divide this model"),
        (on_cpu, {"tensor_parallel_size": 2, "lora_dir": "."}, "does not work on a model that is split"),
        (lambda: TorchBackend(TorchOptions(device="cpu", triton=True)), {}, "need a CUDA device"),
        (PaddleBackend, {"dtype": "float16", "threads": 1}, "use --dtype float32"),
    ],
)
async def test_a_refusal(hub, plain, backend, settings, said):
    hub.push(NAME, plain)
    assert said in await refusal(hub, backend(), **settings)


async def test_more_ranks_than_gpus(hub, plain, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    hub.push(NAME, plain)
    assert "cuda:1 is not available" in await refusal(hub, TorchBackend(), tensor_parallel_size=2, threads=1)


@pytest.mark.parametrize(("backend", "ranks"), [(on_cpu, 1), (on_cpu, 2), (PaddleBackend, 1)])
async def test_a_device_that_was_tried_then_serves(hub, plain, backend, ranks):
    hub.push(NAME, plain)
    async with serving(NAME, backend(), tensor_parallel_size=ranks, threads=1, kv_cache_tokens=256) as api:
        reply = await api.post(COMPLETIONS, prompt="hi", max_tokens=3, ignore_eos=True)
    assert reply["usage"]["completion_tokens"] == 3


def test_hosts_with_different_commits_are_refused(hub, plain, tmp_path):
    old = hub.push(NAME, plain)
    new = hub.push(NAME, configured(plain, rope_theta=5.0))
    port = free_port()
    env = {"GLOO_SOCKET_IFNAME": "lo"}
    with (
        second_host(port, NAME, {**env, "HF_HOME": tmp_path / "other", "SLOTSERVE_REVISION": old}),
        server_process(NAME, *FLAGS, command=torchrun(0, port), env=env, ready=False) as server,
    ):
        server.wait_for_log(f"at commit {old}, and rank 0 at {new}")
