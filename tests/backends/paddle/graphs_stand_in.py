"""The C++ side of Paddle's CUDA graphs. A replay repeats the captured launches, and runs none of the model's code.

So shapes, addresses, numbers and host tensors are frozen. As on a GPU, a capture computes nothing and cannot wait for
the device, and one that tries leaves Paddle capturing for good.
"""

import threading
from itertools import count

import paddle

from .kernels_stand_in import HOST, memory


def _tensors(value):
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in _tensors(each)]
    return [value] if paddle.is_tensor(value) else []


class Graph:
    def __init__(self, graphs, pool):
        self._graphs = graphs
        self.pool = pool
        self.thread = threading.current_thread()
        self.is_valid = True
        self._launches = []
        self._addresses = []
        self._made = []

    def record(self, function, arguments, keywords, result):
        inputs = _tensors([arguments, keywords])
        self._addresses += [(tensor, tensor.data_ptr()) for tensor in inputs]
        given = {tensor.data_ptr() for tensor in inputs}
        outputs = [None if tensor.data_ptr() in given else tensor for tensor in _tensors(result)]
        self._made += [tensor for tensor in outputs if tensor is not None]
        frozen = [_host_copy(each) if paddle.is_tensor(each) and each.name == HOST else each for each in arguments]
        self._launches.append((function, frozen, keywords, outputs))

    def spoil(self):
        for tensor in self._made:
            memory(tensor).view("uint8")[...] = 0xFF  # NaN

    def replay(self):
        assert all(tensor.data_ptr() == address for tensor, address in self._addresses), "an input has moved"
        self._graphs.gpu.check_alive()
        self._graphs.replays += 1
        if last := self._graphs.last_replayed.get(self.pool):
            last.spoil()  # graphs of one pool reuse each other's memory
        self._graphs.last_replayed[self.pool] = self
        for function, arguments, keywords, outputs in self._launches:
            for kept, made in zip(outputs, _tensors(function(*arguments, **keywords)), strict=True):
                if kept is not None:
                    memory(kept)[...] = memory(made)


def _host_copy(tensor):
    copy = tensor.clone()
    copy.name = HOST
    return copy


class Graphs:
    def __init__(self, gpu):
        self.gpu = gpu
        self.replays = 0
        self.last_replayed = {}
        self._pools = count(1)
        self._open = None
        self._has_allocator = False
        self._in_launch = False

    @property
    def is_capturing(self):
        return self._open is not None and self._open.thread is threading.current_thread()

    def gen_new_memory_pool_id(self):
        return next(self._pools)

    def begin_capture_with_pool_id(self, place, mode, pool_id):
        assert (f"gpu:{place.index}", mode) == (self.gpu.place, 1)  # 1 is for this thread alone
        if self._open:
            raise RuntimeError("(PermissionDenied) CUDA Graph can only captured one by one.")
        self._open = Graph(self, pool_id)
        self._has_allocator = True

    def end_capture(self):
        self._has_allocator = False
        if not self._open.is_valid:
            raise OSError("(External) CUDA error(901), operation failed due to a previous error during capture.")
        graph, self._open = self._open, None
        graph.spoil()
        return graph

    def wait(self):
        """Whatever makes the host wait for the device calls this."""
        if self.is_capturing and not self._in_launch:
            self._open.is_valid = False
            raise OSError("(External) CUDA error(900), operation not permitted when stream is capturing.")

    def launches(self, function):
        """A kernel that a capture records. What is not wrapped so keeps the value that it had in the capture."""

        def call(*arguments, **keywords):
            self.gpu.check_alive()
            if not self.is_capturing or self._in_launch:
                return function(*arguments, **keywords)
            if not self._has_allocator:
                raise ValueError("(InvalidArgument) Required cuda_graph_allocator_ shall not be nullptr")
            self._in_launch = True
            try:
                result = function(*arguments, **keywords)
                self._open.record(function, arguments, keywords, result)
            finally:
                self._in_launch = False
            return result

        return call
