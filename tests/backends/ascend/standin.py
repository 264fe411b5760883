"""A `torch_npu` whose operators have the real schemas, and run `kernels` on the CPU."""

import sys
import threading
import types
from collections import Counter
from importlib.machinery import ModuleSpec
from pathlib import Path

import torch

from slotserve.backends.ascend import vendor
from slotserve.backends.torch.step import TorchStep

from . import kernels
from .kernels import need

SOC_VERSIONS = {"A2": 222, "A3": 253, "310P": 202}
SCHEMAS = {
    line.split("(")[0].split("::")[1]: line for line in Path(__file__).with_name("schemas.txt").read_text().splitlines()
}
NOT_ON_310P = {"npu_scatter_pa_kv_cache", "npu_fused_infer_attention_score", "npu_rotary_mul"}
NZ_OPERATORS = {"npu_format_cast", "empty_with_format"}


class Runtime:
    """`torch_npu.npu`."""

    def __init__(self, soc_version):
        self.soc_version, self.devices = soc_version, 2
        self.free, self.step_bytes = 2**26, 2**20
        self.config = types.SimpleNamespace(allow_internal_format=False)
        self.jit_compile, self.broken = True, False
        self.current = {}  # by thread
        self.peak = 0

    def device_count(self):
        return self.devices

    def set_device(self, device):
        need(device.index < self.devices, "a device that exists")
        self.current[threading.get_ident()] = device

    def get_soc_version(self):
        return self.soc_version

    def set_compile_mode(self, jit_compile=False):
        self.jit_compile = jit_compile

    def synchronize(self, device=None):
        if self.broken:
            raise RuntimeError("npuSynchronizeDevice: the stream is in an abnormal state")

    def empty_cache(self):
        pass

    def mem_get_info(self, device=None):
        return self.free, 2 * self.free

    def reset_peak_memory_stats(self, device=None):
        self.peak = 0

    def max_memory_allocated(self, device=None):
        return self.peak


class StandIn(types.ModuleType):
    """Set an entry of `kernels` to plant a fault. `calls` counts the calls that returned, by operator."""

    def __init__(self, chip):
        super().__init__("torch_npu")
        self.__spec__ = ModuleSpec("torch_npu", None)
        self.chip, self.npu = chip, Runtime(SOC_VERSIONS[chip])
        self.kernels = {name: getattr(kernels, name) for name in SCHEMAS}
        self.calls = Counter()
        self._libraries = {namespace: torch.library.Library(namespace, "FRAGMENT") for namespace in ("npu", "atb")}
        for name, schema in SCHEMAS.items():
            namespace, _, signature = schema.partition("::")
            library = self._libraries[namespace]
            if not hasattr(getattr(torch.ops, namespace), name):  # the real wheel, if loaded, has defined it
                library.define(signature)
            library.impl(name, self._kernel(name), "BackendSelect" if name == "empty_with_format" else "CPU")
            setattr(self, name, getattr(getattr(torch.ops, namespace), name))

    def unregister(self):
        for library in self._libraries.values():
            library._destroy()

    def _kernel(self, name):
        def run(*args, **kwargs):
            self._admit(name, args)
            result = self.kernels[name](*args, **kwargs)
            self.calls[name] += 1
            self.npu.peak = self.npu.step_bytes
            return result

        return run

    def _admit(self, name, args):
        need(threading.get_ident() in self.npu.current, "set_device on this thread")
        need(name not in NZ_OPERATORS or self.npu.config.allow_internal_format, "allow_internal_format")
        if self.chip != "310P":
            need(not name.startswith("_npu"), "a 310P, for this form of the NNAL operators")
            return
        need(name not in NOT_ON_310P, "an A2 or an A3")
        need(not self.npu.jit_compile, "jit_compile=False")
        need(not any(getattr(arg, "dtype", None) == torch.bfloat16 for arg in args), "float16 on a 310P")
        need(name != "npu_swiglu" or args[0].shape[-1] % 32 == 0, "a width that divides by 32")
        need(name != "npu_rms_norm" or args[0].shape[-1] >= 16, "a last axis of 32 bytes")


def install(monkeypatch, chip):
    """Until `monkeypatch` is undone, the backend finds this chip, and keeps its tensors on the CPU."""
    standin, upload = StandIn(chip), TorchStep.upload
    monkeypatch.setitem(sys.modules, "torch_npu", standin)
    monkeypatch.setattr(vendor, "DEVICE_TYPE", "cpu")
    monkeypatch.setattr(TorchStep, "upload", lambda step, array: kernels.mark(upload(step, array), "uploaded"))
    monkeypatch.setenv("PYTORCH_NPU_ALLOC_CONF", "expandable_segments:True")
    return standin
