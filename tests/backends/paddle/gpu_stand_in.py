"""A GPU on Paddle's CPU build: its fused kernels and graphs, the half-precision kernels, and CUDA's queries."""

from typing import NamedTuple

import paddle
from paddle import _C_ops
from paddle.device.cuda import graphs
from paddle.nn import functional

from .graphs_stand_in import Graphs
from .kernels_stand_in import HALVES, HOST, NAMES, Kernels, memory

MIB = 2**20


class _CudaPlace(NamedTuple):
    index: int


class StandInGpu:
    """Two GPUs. The peak is the largest product made since the last reset, so it grows with the work profiled."""

    def __init__(self, monkeypatch):
        self.capability = (9, 0)
        self.free = 64 * MIB
        self.is_dead = False
        self.place = None
        self.contexts = set()  # the GPUs on which this process holds memory
        self.largest_product = 0
        self.kernels = Kernels(self)
        self.graphs = Graphs(self)
        # Only the GPU build has these.
        self.flags = {"FLAGS_selected_gpus": "", "FLAGS_flash_attn_version": 2, "FLAGS_cudnn_deterministic": False}
        self._before_product = None
        for replacement in [*self._device(), *self._transfers(), *self._kernels()]:
            monkeypatch.setattr(*replacement, raising=False)

    def die(self):
        """Once a kernel has faulted, every later call fails."""
        self.is_dead = True
        self.check_alive()

    def check_alive(self):
        if self.is_dead:
            raise OSError("(External) CUDA error(700), an illegal memory access was encountered.")

    def fail_next_product(self, error):
        def fail():
            self._before_product = None
            raise error

        self._before_product = fail

    def _device(self):
        core, cuda = paddle.base.core, paddle.device.cuda
        get_flags, set_flags = paddle.get_flags, paddle.set_flags

        def get(names):
            return {name: self.flags[name] for name in names} if set(names) <= set(self.flags) else get_flags(names)

        def put(flags):
            return self.flags.update(flags) if set(flags) <= set(self.flags) else set_flags(flags)

        def reset_peak(device):
            self.largest_product = self._about(device, 0)

        return [
            (paddle, "is_compiled_with_cuda", lambda: True),
            (paddle, "CUDAPlace", _CudaPlace),
            (paddle, "set_device", self._set_device),
            (paddle, "set_flags", put),
            (paddle, "get_flags", get),
            (paddle.base.framework, "get_flags", get),
            (paddle.device, "synchronize", self._synchronize),
            (cuda, "device_count", lambda: 2),
            (cuda, "empty_cache", self._empty_cache),
            (cuda, "get_device_capability", lambda device: self._about(device, self.capability)),
            (cuda, "memory_reserved", lambda device: self._about(device, 5 * MIB)),
            (cuda, "max_memory_reserved", lambda device: self._about(device, 5 * MIB + self.largest_product)),
            (cuda, "reset_max_memory_reserved", reset_peak),
            (core, "gpu_memory_available", lambda: self.free),  # the driver's figure, with nothing held back
            (core, "set_cublas_switch", lambda on: setattr(self, "tf32", on)),
            (graphs, "CoreCUDAGraph", self.graphs),
        ]

    def _transfers(self):
        to_tensor, numpy = paddle.to_tensor, paddle.Tensor.numpy

        def upload(data, dtype=None, place=None):
            if place is None:
                self._wait()
            tensor = to_tensor(data, dtype)
            if isinstance(place, paddle.CPUPlace):
                tensor.name = HOST
            return tensor

        def download(tensor, *arguments):
            self._wait()
            return numpy(tensor, *arguments)

        return [(paddle, "to_tensor", upload), (paddle.Tensor, "numpy", download)]

    def _kernels(self):
        lacking_halves = {
            paddle: ["gather"],
            paddle.Tensor: ["__add__", "__mul__"],
            functional: ["silu", "gelu", "swiglu", "sigmoid"],
        }
        others = {
            paddle: ["concat", "split", "mean", "rsqrt"],
            paddle.Tensor: ["astype", "__sub__", "__matmul__", "sum", "exp", "rsqrt", "sigmoid", "clip"],
            functional: ["softplus"],
        }
        kernels = [
            *[(_C_ops, name, getattr(self.kernels, name)) for name in NAMES],
            *[
                (owner, name, _widened(getattr(owner, name)))
                for owner, names in lacking_halves.items()
                for name in names
            ],
            *[(owner, name, getattr(owner, name)) for owner, names in others.items() for name in names],
            (paddle, "matmul", self._watched(_widened(paddle.matmul))),
            (paddle.Tensor, "scatter_", _scatter),
        ]
        return [(owner, name, self.graphs.launches(kernel)) for owner, name, kernel in kernels]

    def _about(self, device, answer):
        assert f"gpu:{device}" == self.place
        return answer

    def _set_device(self, device):
        self.place = device
        self.contexts.add(device)

    def _empty_cache(self):
        self.contexts.update(f"gpu:{index}" for index in (self.flags["FLAGS_selected_gpus"] or "0,1").split(","))

    def _synchronize(self, device):
        assert device == self.place
        self._wait()

    def _wait(self):
        self.check_alive()
        self.graphs.wait()

    def _watched(self, matmul):
        def watched(*arguments, **keywords):
            if self._before_product:
                self._before_product()
            product = matmul(*arguments, **keywords)
            self.largest_product = max(self.largest_product, int(product.size) * product.element_size())
            return product

        return watched


def _widened(function):
    """Computes in float32 and rounds, as a half-precision kernel does. Like one, it takes no mix of float types."""

    def call(*arguments, **keywords):
        floats = {each.dtype for each in arguments if paddle.is_tensor(each) and each.is_floating_point()}
        if not floats.intersection(HALVES):
            return function(*arguments, **keywords)
        (dtype,) = floats
        wide = [each.astype("float32") if getattr(each, "dtype", None) == dtype else each for each in arguments]
        return function(*wide, **keywords).astype(dtype)

    return call


def _scatter(target, index, updates):
    assert (updates.dtype, list(updates.shape)) == (target.dtype, [*index.shape, *target.shape[1:]])
    rows = updates.clone().contiguous()  # on a view itself, that would work in place, and a replay would read the copy
    memory(target)[memory(index)] = memory(rows)
