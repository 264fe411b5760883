"""`torch_npu.npu`: memory, streams, the launch queue and graphs, as torch-npu's source has them."""

import contextlib
import os
import threading
import types

import torch
from torch.utils import _python_dispatch
from torch.utils._pytree import tree_leaves

from .kernels import need

INNER_ERROR = "The Inner error is reported as above. The process exits for this inner error, and "
_SYNCHRONOUS = (torch.ops.aten._local_scalar_dense, torch.ops.aten.nonzero, torch.ops.aten.lift_fresh)


class LaunchError(RuntimeError):
    """Raised by a kernel for a failure that comes after its arguments were accepted, and so in the launch queue."""


class Stream:
    def __init__(self, device=None, queued=True):
        self.queued = queued


class Runtime:
    def __init__(self, soc_version):
        self.soc_version, self.devices = soc_version, 2
        self.config = types.SimpleNamespace(allow_internal_format=False)
        self.jit_compile = True
        self.broken = False  # as after a trap: every wait fails
        self.dead = False  # as after a failed launch: nothing fails, and nothing runs
        self.current = {}  # by thread
        self.free, self.step_bytes, self.workspace_bytes, self.graph_bytes = 2**26, 2**20, 0, 0
        self.peak = self.reserved = self.workspace = 0
        self.most_graphs = 64
        self.graphs = []
        self.replays = 0
        self.active = self.default = Stream()
        self.capturing = None  # a graph
        self.recording = None  # the list that takes calls, which then do not run
        self._task = None
        self._intercepted = None  # the thread
        self.Stream = Stream
        self.SyncLaunchStream = lambda device=None: Stream(queued=False)
        self.NPUGraph = lambda: Graph(self)
        self.Event = lambda: Event(self)
        self.ExternalEvent = lambda: ExternalEvent(self)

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
        self._wait()
        for graph in self.graphs:
            graph.known_done = graph.replays

    def empty_cache(self):
        self.reserved = self.workspace = 0

    def mem_get_info(self, device=None):
        return self.free - self.reserved - self.workspace - self.graph_bytes * len(self.graphs), 2 * self.free

    def memory_reserved(self, device=None):
        return self.reserved

    def reset_peak_memory_stats(self, device=None):
        self.peak = 0

    def max_memory_allocated(self, device=None):
        return self.peak

    def current_stream(self, device=None):
        return self.active

    @contextlib.contextmanager
    def stream(self, stream):
        before, self.active = self.active, stream
        try:
            yield
        finally:
            self.active = before

    def graph_pool_handle(self):
        return 0, 1

    def graph_task_group_begin(self, stream):
        need(self.capturing and stream is self.capturing.stream, "a stream that is capturing")
        self.recording = []

    def graph_task_group_end(self, stream):
        task = types.SimpleNamespace(calls=self.recording, stream=stream)
        self.recording = self.capturing.work
        self.recording.append(task)
        return task

    def graph_task_update_begin(self, stream, handle):
        need(stream is self.active and stream not in (handle.stream, self.default), "updates on a stream of their own")
        self._task = handle
        self._record([])

    def graph_task_update_end(self, stream):
        calls = self.recording
        self._record(None)
        if calls:
            need([call[0] for call in calls] == [call[0] for call in self._task.calls], "the task's own operators")
            self._task.calls = calls

    def _launch(self, operator, args, kwargs, *, checked_in_queue):
        """The first failure in the queue is raised once, and is the end of the queue."""
        try:
            return operator(*args, **kwargs)
        except RuntimeError as error:
            if self.active.queued and (isinstance(error, LaunchError) or (checked_in_queue and not self.capturing)):
                self._die()
                raise RuntimeError(f"{INNER_ERROR}{error}") from None
            raise

    def _die(self):
        """Call it on the device's thread."""
        self.dead = True
        self._record(self.recording)

    def _wait(self):
        need(not self.capturing, "no wait and no synchronous copy during a capture (107030)")
        need(not any(graph.pending for graph in self.graphs), "a record of each event that a replay waits for")
        if self.broken:
            raise RuntimeError("npuSynchronizeDevice: the stream is in an abnormal state")

    def _record(self, calls):
        self.recording = calls
        wanted = self.dead or calls is not None
        if wanted and self._intercepted is None:
            _python_dispatch._push_mode(_Interceptor(self))
            self._intercepted = threading.get_ident()
        elif not wanted and self._intercepted == threading.get_ident():
            _python_dispatch._pop_mode()
            self._intercepted = None


class _Interceptor(_python_dispatch.TorchDispatchMode):
    """Sees torch's own operators as well as the vendor's, to record or drop them."""

    def __init__(self, runtime):
        super().__init__()
        self._runtime = runtime

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # which would import it

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        runtime, kwargs = self._runtime, kwargs or {}
        if operator.overloadpacket in _SYNCHRONOUS:
            runtime._wait()
        if operator.is_view or operator.overloadpacket is torch.ops.aten._unsafe_view:
            return operator(*args, **kwargs)
        if "recurrent" in operator.__name__:  # it writes its states, and its result is new
            outputs = [result := torch.empty_like(args[2])]
        elif operator._schema.is_mutable or "workspace" in kwargs:  # the schema of `.out` hides what it writes
            outputs = []
            result = tuple(kwargs["out"]) if "workspace" in kwargs else args[0] if operator._schema.returns else None
        else:
            result = operator(*args, **kwargs)  # only for its shapes
            outputs = _tensors(result)
        if runtime.dead:
            for output in outputs:
                output.zero_()
        else:
            runtime.recording.append((operator, args, kwargs, outputs))
        return result


def _tensors(result):
    return [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]


def _run(operator, args, kwargs, outputs):
    for output, value in zip(outputs, _tensors(operator(*args, **kwargs)), strict=False):
        output.copy_(value)


class Graph:
    """Keeps each call with the very tensors and Python values that it had, and runs no Python of the model's again."""

    def __init__(self, runtime):
        self._runtime = runtime
        self.work, self.pending = [], []
        self.stream = None
        self.replays = self.known_done = 0

    def capture_begin(self, pool=None, capture_error_mode="global"):
        runtime = self._runtime
        need(os.environ.get("TASK_QUEUE_ENABLE") != "2", "TASK_QUEUE_ENABLE of 0 or 1 during a capture")
        need(runtime.active is not runtime.default, "a capture on a stream other than the default")
        need(self.stream is None and not runtime.capturing, "one capture for each graph, and one at a time")
        need(len(runtime.graphs) < runtime.most_graphs, "a free stream: stream resources are insufficient (207008)")
        self.stream, runtime.capturing = runtime.active, self
        runtime._record(self.work)

    def capture_end(self):
        runtime = self._runtime
        need(runtime.active is self.stream and runtime.recording is self.work, "an end on the same stream, in no task")
        runtime.capturing = None
        runtime._record(None)
        runtime.graphs.append(self)

    def replay(self):
        has_tasks = any(isinstance(item, types.SimpleNamespace) for item in self.work)
        need(self in self._runtime.graphs and not self.pending, "a finished capture, and no replay that is stuck")
        need(not has_tasks or self.known_done == self.replays, "the last replay's end before its tasks are updated")
        self.replays += 1
        self._runtime.replays += 1
        self.pending = self.work[::-1]
        self.advance()
        if os.environ.get("ASCEND_LAUNCH_BLOCKING") == "1":
            self._runtime.synchronize()

    def advance(self):
        """Runs as far as an event that has not been recorded."""
        while self.pending and not (isinstance(self.pending[-1], ExternalEvent) and not self.pending[-1].recorded):
            item = self.pending.pop()
            if isinstance(item, types.SimpleNamespace):
                for call in item.calls:
                    _run(*call)
            elif isinstance(item, tuple):
                _run(*item)
            elif callable(item):
                item()


class Event:
    def __init__(self, runtime):
        self._runtime = runtime
        self._replays = {}

    def record(self, stream=None):
        self._replays = {graph: graph.replays for graph in self._runtime.graphs}

    def synchronize(self):
        self._runtime._wait()
        for graph, replays in self._replays.items():
            graph.known_done = max(graph.known_done, replays)


class ExternalEvent:
    def __init__(self, runtime):
        self._runtime = runtime
        self.recorded = False

    def wait(self, stream=None):
        self._runtime.capturing.work.append(self)

    def reset(self, stream=None):
        self._runtime.capturing.work.append(lambda: setattr(self, "recorded", False))

    def record(self, stream=None):
        self.recorded = True
        for graph in self._runtime.graphs:
            graph.advance()
