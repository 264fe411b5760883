"""Probing, options, and the choice of device and precision."""

import subprocess
import sys
from dataclasses import replace
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest
import torch

from slotserve.backends import LoadConfig, StartupError, registry
from slotserve.backends.machine import nvidia
from slotserve.backends.model.families import read_architecture
from slotserve.backends.registry import parse_options
from slotserve.backends.torch import TorchBackend, choice, probe
from slotserve.backends.torch.cuda.device import Cuda
from slotserve.backends.torch.device import Cpu, Mps
from slotserve.backends.torch.ops import TorchOps
from slotserve.backends.torch.options import TorchOptions
from tests.support.checkpoints import FAMILIES, save_tiny

from .helpers import backend

CPU_BUILD, CUDA_BUILD = "cuda: Optional[str] = None\n", "debug = False\ncuda: Optional[str] = '12.8'\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma")
    save_tiny(folder, "gemma3_text", **FAMILIES["gemma3_text"])
    return folder


async def refusal(served, folder, **config):
    try:
        with pytest.raises(StartupError) as raised:
            await served.load(LoadConfig(model=folder, **config))
    finally:
        await served.close()
    assert "\n" not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize(
    ("driver", "nodes", "visible", "count"),
    [
        (None, 0, None, 0),
        (None, 0, "GPU-8f2c", 0),
        (None, 2, None, 2),  # a container without NVML
        (1, 0, None, 1),  # WSL
        (1, 8, None, 1),  # a container that has the host's nodes, and may open one
        ("fails", 2, None, 0),
        (4, 4, "", 0),
        (4, 4, "-1", 0),
        (4, 4, "3, 1", 2),
        (4, 4, "0,2,-1,1", 2),
        (4, 4, "4", 0),
        (4, 4, "1,1", 0),
        (4, 4, "GPU-8f2c,GPU-01aa", 2),
    ],
)
def test_gpu_count(tmp_path, monkeypatch, driver, nodes, visible, count):
    def get_count(pointer):
        pointer.contents.value = driver
        return 0

    def library(name):
        if driver is None or (not nodes and "wsl" not in name):
            raise OSError(name)
        status = 9 if driver == "fails" else 0
        return SimpleNamespace(nvmlInit_v2=lambda: status, nvmlDeviceGetCount_v2=get_count, nvmlShutdown=lambda: 0)

    for name in ("nvidiactl", "nvidia-uvm", *(f"nvidia{index}" for index in range(nodes))):
        (tmp_path / name).touch()
    monkeypatch.setattr(nvidia, "_DEVICE_FOLDER", tmp_path)
    monkeypatch.setattr(nvidia.ctypes, "CDLL", library)
    monkeypatch.setattr(nvidia.os, "environ", {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})
    assert nvidia.gpu_count() == count


def pretend(monkeypatch, folder, machine, build):
    (folder / "version.py").write_text(build or "")
    spec = build and ModuleSpec("torch", None, origin=str(folder / "__init__.py"))
    monkeypatch.setattr(probe, "find_spec", lambda name: spec)
    monkeypatch.setattr(nvidia, "gpu_count", lambda: int(machine == "nvidia"))
    system = SimpleNamespace(system=lambda: "Darwin" if machine == "mac" else "Linux", machine=lambda: "arm64")
    monkeypatch.setattr(probe, "platform", system)


@pytest.mark.parametrize(
    ("machine", "build", "usable", "rank", "idle", "said"),
    [
        ("plain", None, False, 0, False, "pip install 'slotserve[torch]'"),
        ("plain", CUDA_BUILD, True, 0, False, "on the CPU"),
        ("nvidia", CUDA_BUILD, True, 20, False, "CUDA 12.8"),
        ("nvidia", CPU_BUILD, True, 20, True, "built without CUDA"),
        ("nvidia", None, False, 20, True, "pip install 'slotserve[torch]'"),
        ("mac", CPU_BUILD, True, 10, False, "MPS"),
        ("mac", None, False, 10, True, "pip install 'slotserve[torch]'"),
    ],
)
def test_probe(tmp_path, monkeypatch, machine, build, usable, rank, idle, said):
    pretend(monkeypatch, tmp_path, machine, build)
    found = TorchBackend.probe()
    assert (found.usable, found.rank, found.idle_device) == (usable, rank, idle)
    assert said in found.detail


@pytest.mark.parametrize("build", [None, CPU_BUILD])
def test_auto_warns_of_an_idle_gpu(tmp_path, monkeypatch, warnings, build):
    entries = registry._entries()
    monkeypatch.setattr(registry, "_entries", lambda: {name: entries[name] for name in ("cpu", "torch")})
    pretend(monkeypatch, tmp_path, "nvidia", build)
    assert registry.choose("auto")[0] == "cpu"
    assert ["slotserve[torch]" in text for text in warnings()] == [True]


def test_probe_imports_no_framework():
    code = "import sys, slotserve.backends.torch as t; t.TorchBackend.probe(); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0


def test_options():
    flags, variables = ["device=cuda:1", "cuda-graphs=false"], {"SLOTSERVE_TORCH_CACHE_SHARE": "0.7"}
    expected = TorchOptions(device="cuda:1", cuda_graphs=False, cache_share=0.7)
    assert parse_options("torch", TorchOptions, flags, variables) == expected
    for flag in ("device=gpu", "device=cuda:", "cache_share=0", "cache_share=90", "triton=maybe", "graphs=false"):
        with pytest.raises(StartupError, match=flag.partition("=")[0]):
            parse_options("torch", TorchOptions, [flag], {})


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"triton": True}, "need a CUDA device"),
        ({"cuda_graphs": True}, "need a CUDA device"),
        ({"device": "cuda", "triton": False, "cuda_graphs": True}, "needs the Triton kernels"),
        ({"cache_share": 0.5}, "set only one"),
    ],
)
async def test_options_that_cannot_be_honoured(folder, options, said):
    assert said in await refusal(backend(**options), folder, kv_cache_tokens=64)


def show_devices(monkeypatch, present, built_for, reachable, mps=False):
    monkeypatch.setattr(nvidia, "gpu_count", lambda: present)
    monkeypatch.setattr(torch.version, "cuda", built_for)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: reachable > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: reachable)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)


@pytest.mark.parametrize(
    ("device", "machine", "said"),
    [
        ("cuda", (0, "12.8", 0), "no NVIDIA GPU is visible"),
        ("cuda", (1, None, 0), "built without CUDA"),
        ("auto", (1, "12.8", 0), "update the NVIDIA driver"),
        ("cuda:2", (2, "12.8", 2), "torch sees 2 GPU"),
        ("mps", (0, None, 0), "Apple silicon"),
    ],
)
async def test_a_missing_device(folder, monkeypatch, device, machine, said):
    show_devices(monkeypatch, *machine)
    assert said in await refusal(backend(device), folder)


@pytest.mark.parametrize(
    ("device", "machine", "place"),
    [
        ("auto", (2, "12.8", 2), "cuda:0"),
        ("cuda:1", (2, "12.8", 2), "cuda:1"),
        ("cpu", (2, "12.8", 2), "cpu"),
        ("auto", (0, None, 0, True), "mps"),
        ("auto", (0, "12.8", 0), "cpu"),
    ],
)
def test_device(monkeypatch, device, machine, place):
    show_devices(monkeypatch, *machine)
    assert choice.choose_device(TorchOptions(device=device)).place == torch.device(place)


@pytest.mark.parametrize("kind", [Cuda, Mps])
def test_precision(folder, monkeypatch, warnings, kind):
    gemma, device = read_architecture(folder), kind(torch.device("cpu"), TorchOptions())
    models = [replace(gemma, overflows_float16=False, dtype=saved) for saved in ("bfloat16", "float16", "float32")]

    def automatic(modern):
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=8 if modern else 7))
        monkeypatch.setattr(torch.backends.mps, "is_macos_or_newer", lambda major, minor: modern)
        return [device.precision("auto", model) for model in (*models, replace(gemma, dtype="float16"))]

    assert automatic(modern=True) == ["bfloat16", "float16", "bfloat16", "bfloat16"]
    assert automatic(modern=False) == ["float16", "float16", "float16", "float32"]
    assert Cpu(device.place, device.options).precision("auto", models[0]) == "float32"
    with pytest.raises(StartupError, match="in bfloat16; use --dtype float16 or float32"):
        device.precision("bfloat16", gemma)
    assert device.precision("float16", gemma) == "float16"
    narrowed_bfloat16, narrowed_float32, asked = warnings()
    assert "this bfloat16 model in float16" in narrowed_bfloat16
    assert "this float32 model in float16" in narrowed_float32
    assert "can overflow float16, which fails the request; prefer --dtype auto" in asked


async def test_out_of_memory_at_load(folder, monkeypatch):
    def full(self, weight):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.\nSee the documentation")

    monkeypatch.setattr(TorchOps, "weight", full)
    assert "ran out of memory" in await refusal(backend(), folder)
