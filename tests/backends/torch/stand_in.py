"""The part of `torch.cuda` that the backend uses, on the CPU: graphs that really replay, and memory really counted."""

import weakref
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import torch
from torch import distributed
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from slotserve.backends.runtime.selfcheck import SelfCheck
from slotserve.backends.torch import choice
from slotserve.backends.torch.cuda.device import Cuda
from slotserve.backends.torch.device import Device

HAS_GPU = torch.cuda.is_available()
TO_HOST = {"cpu", "item", "tolist", "numpy", "nonzero", "bincount", "__bool__", "__int__", "__float__", "__index__"}
NOT_PERMITTED = "CUDA error: operation not permitted when stream is capturing"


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
            raise RuntimeError(NOT_PERMITTED)
        return function(*args, **(kwargs or {}))


class Recording(TorchDispatchMode):
    """A capture computes nothing. So no operator writes to its arguments, and no kernel or collective runs."""

    def __init__(self, graph):
        super().__init__()
        self.graph = graph

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operator.__name__
        if "lift_fresh" in name:
            raise RuntimeError("a graph would read host memory that is gone by the time it is replayed")
        if waits_for_the_device(operator, args, kwargs):
            raise RuntimeError(NOT_PERMITTED)
        if operator._schema.is_mutable:
            self.graph.record(operator, args, kwargs)
            return kwargs.get("out", args[0])
        try:
            result = operator(*args, **kwargs)
        except IndexError:  # it is run only for its result's shape, and its indices may be stale or not yet computed
            result = operator(*tree_map_only(torch.Tensor, torch.zeros_like, args), **kwargs)
        given = {address(each) for each in tensors((args, kwargs))}
        if made := [each for each in tensors(result) if address(each) not in given]:
            self.graph.temporaries += (each.untyped_storage() for each in made)
            if "empty" not in name:
                self.graph.record(operator, args, kwargs, result)
        return result


def waits_for_the_device(operator, args, kwargs):
    """Whether the host needs values to go on, if only to learn the result's shape."""
    if operator.__name__.startswith(("index.", "index_put")):
        return any(index.dtype == torch.bool for index in tensors(args[1]))
    needs_values = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(operator.tags)
    return bool(needs_values) and "output_size" not in kwargs


class Pointer:
    """All that a graph knows of a tensor. It does not keep the memory alive."""

    def __init__(self, tensor):
        self._storage = weakref.ref(tensor.untyped_storage())
        self._dtype = tensor.dtype
        self._layout = (tensor.storage_offset(), tensor.shape, tensor.stride())

    def follow(self):
        assert self._storage() is not None, "a graph uses memory that has been freed"
        return torch.empty(0, dtype=self._dtype).set_(self._storage(), *self._layout)


class Workspace:
    """cuBLAS's. torch makes one for a stream at its first product, and frees it when any graph of that stream goes."""


class Stream:
    def __init__(self, device):
        self.workspace = None


class Graph:
    """Like a real one, a replay runs no Python of the model's: only the same operators, on the same memory."""

    def __init__(self):
        self._calls = []
        self.temporaries = []
        self.workspaces = []  # weak references
        self._cuda.graphs.add(self)

    def capture_begin(self, pool, capture_error_mode):
        assert self._cuda.current_stream is not None, "the default stream cannot be captured"
        assert self._cuda.capturing is None
        self._cuda.capturing = self
        self.pool = pool
        weakref.finalize(self, setattr, self._cuda.current_stream, "workspace", None)
        self._modes = [NoTransfers().__enter__(), Recording(self).__enter__()]

    def record(self, function, args, kwargs, result=()):
        self._calls.append((function, *tree_map_only(torch.Tensor, Pointer, (args, kwargs, result))))

    def capture_end(self):
        while self._modes:
            self._modes.pop().__exit__(None, None, None)
        self._cuda.capturing = None
        self._cuda.captures += 1

    def replay(self):
        assert self._cuda.capturing is None
        assert all(each() for each in self.workspaces), "a graph uses a cuBLAS workspace that has been freed"
        self._cuda.replays += 1
        self._scramble()
        for function, *pointers in self._calls:
            args, kwargs, outputs = tree_map_only(Pointer, Pointer.follow, pointers)
            results = tensors(function(*args, **kwargs))
            for output, result in zip(tensors(outputs), results, strict=False):
                output.copy_(result)
        self._scramble()

    def _scramble(self):
        """Other graphs use the same pool. These bits are NaN, and -1."""
        for storage in self.temporaries:
            storage.fill_(255)


def interpret_triton(monkeypatch):
    """Call it before importing the kernels, since Triton decides at import whether to interpret them."""
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder
    from triton.runtime.jit import JITFunction

    first_call, prepared = InterpretedFunction.__call__, {}

    def call(self, *args, **named):
        """Triton patches its language anew at each call inside a kernel, which takes a quarter of the time."""
        if self.fn in prepared:
            return prepared[self.fn](*args, **named)
        function = InterpretedFunction(self.fn)
        prepared[self.fn] = function.rewrite()
        return first_call(function, *args, **named)

    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(InterpretedFunction, "__call__", call)
    # Triton's own library, such as tl.sum, is imported already and so is not set up to be interpreted.
    monkeypatch.setattr(JITFunction, "__call__", call)
    # Another quarter goes on tests for overflow, whose results the interpreter throws away.
    monkeypatch.setattr(interpreter_builder, "options", replace(interpreter_builder.options, sanitize_overflow=False))


def skip_kernel_checks(monkeypatch):
    """They take seconds in the interpreter. So does the fused sampler, which is left out."""
    monkeypatch.setattr(SelfCheck, "agree", lambda *args: True)
    monkeypatch.setattr(Cuda, "create_arrays", Device.create_arrays)


class StandInCuda:
    def __init__(self, monkeypatch):
        from triton.runtime.interpreter import InterpretedFunction

        self.properties = SimpleNamespace(major=8, minor=0, multi_processor_count=2)
        self.memory = Memory(total=2**28)
        self.current_stream = self.capturing = self.sticky_error = None
        self.captures = self.replays = 0
        self.graphs = weakref.WeakSet()
        self._has_communicated = False
        monkeypatch.setattr(InterpretedFunction, "run", self._capturable(InterpretedFunction.run))
        monkeypatch.setattr(functional, "linear", self._with_workspace(functional.linear))
        for name in ("all_reduce", "all_gather", "all_to_all_single"):
            monkeypatch.setattr(distributed, name, self._collective(getattr(distributed, name)))
        monkeypatch.setattr(distributed, "destroy_process_group", self._leaving(distributed.destroy_process_group))
        monkeypatch.setattr(choice, "_gpu", lambda index: torch.device("cpu"))
        monkeypatch.setattr(torch, "get_device_module", lambda device: self.memory)
        for name, value in {
            "set_device": lambda device: None,
            "get_device_properties": lambda device: self.properties,
            "synchronize": self._synchronize,
            "empty_cache": self._refuse_in_a_capture,
            "graph_pool_handle": list,
            "Stream": Stream,
            "stream": self._stream,
            "CUDAGraph": type("CUDAGraph", (Graph,), {"_cuda": self}),
        }.items():
            monkeypatch.setattr(torch.cuda, name, value)

    def _capturable(self, function):
        def run_or_record(*args, **kwargs):
            if self.capturing is None:
                function(*args, **kwargs)
            else:
                self.capturing.record(function, args, kwargs)

        return run_or_record

    def _with_workspace(self, product):
        def run(*args):
            stream, graph = self.current_stream, self.capturing
            if stream and not stream.workspace:
                stream.workspace = Workspace()
                if graph:
                    graph.pool.append(stream.workspace)  # a pool gives nothing back while one of its graphs lives
            if graph:
                graph.workspaces.append(weakref.ref(stream.workspace))
            return product(*args)

        return run

    def _collective(self, function):
        def communicate(*args, **kwargs):
            if not self._has_communicated:  # the first collective sets NCCL up
                self._refuse_in_a_capture()
            self._has_communicated = True
            self._capturable(function)(*args, **kwargs)

        return communicate

    def _leaving(self, function):
        def leave():
            self.graphs_at_leaving = len(self.graphs)  # NCCL would wait for ever for these to be destroyed
            function()

        return leave

    def _refuse_in_a_capture(self):
        if self.capturing is not None:
            raise RuntimeError(NOT_PERMITTED)

    def _synchronize(self, device):
        self._refuse_in_a_capture()
        if self.sticky_error:
            raise RuntimeError(self.sticky_error)

    @contextmanager
    def _stream(self, stream):
        self.current_stream = stream
        try:
            yield
        finally:
            self.current_stream = None
