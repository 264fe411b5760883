"""The part of `torch.cuda` that the backend uses, on the CPU: graphs that really replay, and memory really counted."""

import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from slotserve.backends.torch import choice

HAS_GPU = torch.cuda.is_available()
TO_HOST = {"cpu", "item", "tolist", "numpy", "nonzero", "bincount", "__bool__", "__int__", "__float__", "__index__"}


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def address(tensor):
    return tensor.untyped_storage().data_ptr()


class Memory(TorchDispatchMode):
    """While entered, it counts the bytes of every tensor that an operator makes, until that is freed."""

    def __init__(self, total):
        super().__init__()
        self.total, self.peak, self.live = total, 0, {}

    @property
    def used(self):
        return sum(self.live.values())

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        given = set() if "lift_fresh" in operator.__name__ else {address(each) for each in tensors((args, kwargs))}
        for tensor in tensors(result):
            if address(tensor) not in given and address(tensor) not in self.live:
                self.live[address(tensor)] = tensor.untyped_storage().nbytes()
                weakref.finalize(tensor.untyped_storage(), self.live.pop, address(tensor), None)
        self.peak = max(self.peak, self.used)
        return result

    def reset_peak_memory_stats(self, device):
        self.peak = self.used

    def max_memory_allocated(self, device):
        return self.peak

    def mem_get_info(self, device):
        return self.total - self.used, self.total

    def synchronize(self, device):
        pass

    def empty_cache(self):
        pass


class NoTransfers(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in TO_HOST:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        return function(*args, **(kwargs or {}))


class Recording(TorchDispatchMode):
    def __init__(self, calls):
        super().__init__()
        self.calls = calls

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if "lift_fresh" in operator.__name__:
            raise RuntimeError("a graph would read host memory that is gone by the time it is replayed")
        result = operator(*args, **(kwargs or {}))
        self.calls.append((lambda: operator(*args, **(kwargs or {})), tensors(result)))
        return result


class Graph:
    """Like a real one, a replay runs no Python of the model's: only the same operators, on the same memory."""

    def __init__(self):
        self._calls = []

    def capture_begin(self, pool, capture_error_mode):
        assert self._cuda.current_stream is not None, "the default stream cannot be captured"
        assert self._cuda.capturing is None
        self._cuda.capturing = self._calls
        self._modes = [NoTransfers().__enter__(), Recording(self._calls).__enter__()]

    def capture_end(self):
        for mode in reversed(self._modes):
            mode.__exit__(None, None, None)
        self._cuda.capturing = None
        self._cuda.captures += 1

    def replay(self):
        self._cuda.replays += 1
        for call, outputs in self._calls:
            for output, result in zip(outputs, tensors(call()), strict=True):
                if address(output) != address(result):
                    output.copy_(result)


class StandInCuda:
    def __init__(self, monkeypatch):
        from triton.runtime.interpreter import InterpretedFunction

        self.properties = SimpleNamespace(major=8, multi_processor_count=2)
        self.memory = Memory(total=2**28)
        self.current_stream = self.capturing = self.sticky_error = None
        self.captures = self.replays = 0
        launch = InterpretedFunction.run

        def launch_or_record(*args, **kwargs):
            if self.capturing is None:
                launch(*args, **kwargs)
            else:
                self.capturing.append((lambda: launch(*args, **kwargs), []))

        monkeypatch.setattr(InterpretedFunction, "run", launch_or_record)
        monkeypatch.setattr(choice, "_gpu", lambda index: torch.device("cpu"))
        monkeypatch.setattr(torch, "get_device_module", lambda device: self.memory)
        for name, value in {
            "set_device": lambda device: None,
            "get_device_properties": lambda device: self.properties,
            "synchronize": self._synchronize,
            "graph_pool_handle": object,
            "Stream": type("Stream", (), {"__init__": lambda stream, device: None}),
            "stream": self._stream,
            "CUDAGraph": type("CUDAGraph", (Graph,), {"_cuda": self}),
        }.items():
            monkeypatch.setattr(torch.cuda, name, value)

    def _synchronize(self, device):
        assert self.capturing is None
        if self.sticky_error:
            raise RuntimeError(self.sticky_error)

    @contextmanager
    def _stream(self, stream):
        self.current_stream = stream
        try:
            yield
        finally:
            self.current_stream = None
