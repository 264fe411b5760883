"""A `torch_npu` whose operators have the real schemas, and run `kernels` on the CPU."""

import sys
import threading
import types
from collections import Counter
from functools import partial
from importlib.machinery import ModuleSpec
from pathlib import Path

import torch
from torch.nn import functional

from slotserve.backends.ascend import attention_310p, vendor
from slotserve.backends.torch import arrays
from slotserve.backends.torch.attention import PortableAttention
from slotserve.backends.torch.step import TorchStep

from . import kernels, quantized_kernels, recurrent_kernels
from .kernels import need
from .runtime import Runtime

SOC_VERSIONS = {"A2": 222, "A3": 253, "310P": 202}
SCHEMAS = {
    line.split("(")[0].split("::")[1]: line for line in Path(__file__).with_name("schemas.txt").read_text().splitlines()
}
FUSED_ATTENTION = "npu_fused_infer_attention_score"
NOT_ON_310P = {"npu_scatter_pa_kv_cache", "npu_fusion_attention", "npu_rotary_mul", "npu_dynamic_quant"}
NZ_OPERATORS = {"npu_format_cast", "empty_with_format"}


class Operator:
    """Launches one of `torch.ops`. NNAL's check their arguments only in the launch queue."""

    def __init__(self, runtime, operator, checked_in_queue):
        self._runtime, self._operator, self._checked_in_queue = runtime, operator, checked_in_queue

    def __call__(self, *args, **kwargs):
        return self._runtime._launch(self._operator, args, kwargs, checked_in_queue=self._checked_in_queue)

    @property
    def out(self):
        return Operator(self._runtime, self._operator.out, self._checked_in_queue)


class StandIn(types.ModuleType):
    """Set an entry of `kernels` to plant a fault. `calls` counts the calls that returned, by operator."""

    def __init__(self, chip):
        super().__init__("torch_npu")
        self.__spec__ = ModuleSpec("torch_npu", None)
        self.chip, self.npu = chip, Runtime(SOC_VERSIONS[chip])
        written = vars(kernels) | vars(quantized_kernels) | vars(recurrent_kernels)
        self.kernels = {name: written[name] for name in SCHEMAS if "." not in name}
        for name in (FUSED_ATTENTION, f"{FUSED_ATTENTION}_v2"):
            self.kernels[f"{name}.out"] = partial(kernels.into_buffers, self._kernel(name))
        self.kernels.update(kernels.ON_310P | quantized_kernels.ON_310P if chip == "310P" else {})
        self.calls = Counter()
        self._libraries = {namespace: torch.library.Library(namespace, "FRAGMENT") for namespace in ("npu", "atb")}
        on_the_wheel = hasattr(torch.ops.npu, "npu_swiglu")  # which has defined them
        for name, schema in SCHEMAS.items():
            namespace, _, signature = schema.partition("::")
            library = self._libraries[namespace]
            if not on_the_wheel:
                library.define(signature)
            library.impl(name, self._kernel(name), "BackendSelect" if name == "empty_with_format" else "CPU")
        for name, schema in SCHEMAS.items():
            if "." not in name:
                namespace = schema.partition("::")[0]
                setattr(
                    self, name, Operator(self.npu, getattr(getattr(torch.ops, namespace), name), namespace == "atb")
                )

    def unregister(self):
        self.npu.dead = False
        self.npu._record(None)
        for library in self._libraries.values():
            library._destroy()

    def _kernel(self, name):
        def run(*args, **kwargs):
            self._admit(name, args)
            result = self.kernels[name](*args, **kwargs)
            self.calls[name] += 1
            self.npu.peak = self.npu.reserved = self.npu.step_bytes
            if name.startswith("_npu"):
                self.npu.workspace = self.npu.workspace_bytes
            return result

        return run

    def _admit(self, name, args):
        need(threading.get_ident() in self.npu.current, "set_device on this thread")
        need(name not in NZ_OPERATORS or self.npu.config.allow_internal_format, "allow_internal_format")
        need(name != "npu_format_cast" or not self.npu.capturing, "no capture, since it is compiled as it runs")
        if self.chip != "310P":
            need(not SCHEMAS[name].startswith("atb"), "a 310P, for this form of the NNAL operators")
            need(name != "npu_quant_grouped_matmul_dequant", "a 310P")
            return
        need(name not in NOT_ON_310P and "fused_infer" not in name, "an A2 or an A3")
        need(not self.npu.jit_compile, "jit_compile=False")
        need(not any(getattr(arg, "dtype", None) == torch.bfloat16 for arg in args), "float16 on a 310P")
        need(name != "npu_swiglu" or args[0].shape[-1] % 32 == 0, "a width that divides by 32")
        need("rms_norm" not in name or args[0].shape[-1] >= 16, "a last axis of 32 bytes")


def install(monkeypatch, chip):
    """Until `monkeypatch` is undone, the backend finds this chip, and keeps its tensors on the CPU."""
    standin, upload = StandIn(chip), TorchStep.upload
    to_host, gelu, allocate = torch.Tensor.cpu, functional.gelu, PortableAttention.allocate

    def on_the_npu():
        return threading.get_ident() in standin.npu.current

    def download(tensor):
        standin.npu._wait()
        return to_host(tensor)

    def tanh_gelu(tensor, approximate="none"):
        return gelu(tensor, approximate="tanh" if on_the_npu() else approximate)

    def allocate_zeros(attention, blocks):
        """As on any device but the CPU."""
        allocate(attention, blocks)
        attention.keys.zero_()
        attention.values.zero_()

    monkeypatch.setattr(PortableAttention, "allocate", allocate_zeros)
    monkeypatch.setattr(torch.Tensor, "cpu", download)
    monkeypatch.setattr(functional, "gelu", tanh_gelu)
    monkeypatch.setattr(vendor, "PCI_DEVICES", Path(__file__).with_name("missing"))
    monkeypatch.setitem(sys.modules, "torch_npu", standin)
    monkeypatch.setattr(vendor, "DEVICE_TYPE", "cpu")
    monkeypatch.setattr(TorchStep, "upload", lambda step, array: kernels.mark(upload(step, array), "uploaded"))
    monkeypatch.setattr(attention_310p, "upload", lambda *args: kernels.mark(arrays.upload(*args), "uploaded"))
    monkeypatch.setenv("PYTORCH_NPU_ALLOC_CONF", "expandable_segments:True")
    return standin
