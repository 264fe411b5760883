"""One captured decoding step, and what has to be refreshed before each replay."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..batch import Batch
from ..runtime.memo import StepMemo
from ..runtime.recurrence import States
from ..torch.step import TorchStep
from .step import AscendStep, Derivation
from .vendor import Npu

T = TypeVar("T")


class _Task(NamedTuple):
    """A call in the graph whose arguments on the host change from step to step."""

    launch: Callable[[TorchStep], object]
    handle: Any
    updated: Any  # an event, for which the graph waits before the call


class GraphStep(AscendStep):
    """A step whose inputs lie at fixed addresses. It refuses plain uploads, whose values a graph would freeze."""

    def __init__(self, batch: Batch, npu: Npu, workspaces: list[Tensor]) -> None:
        """Graphs never run at the same time, so they share `workspaces`."""
        super().__init__(batch, npu.device)
        self._api = npu.api.npu
        self._workspaces = workspaces
        self._kept = StepMemo()
        self._inputs: dict[Hashable, tuple[Tensor, Derivation]] = {}
        self._tasks: list[_Task] = []
        self._capturing = False
        self._graph = self._api.NPUGraph()
        self._replayed = self._api.Event()
        self.tokens = super().upload(batch.tokens.astype(np.int64))
        self.positions = self.derive("positions", lambda batch: batch.positions.astype(np.int64))

    @cached_property
    def decoding_states(self) -> States:
        sources = self.derive("sources", lambda batch: batch.state_sources.astype(np.int64))
        return sources, self.derive("targets", lambda batch: batch.state_targets.astype(np.int64))

    def upload(self, array: NDArray[Any]) -> NoReturn:
        raise RuntimeError("a graph can read only its fixed buffers")

    def derive(self, key: Hashable, derivation: Derivation) -> Tensor:
        if key not in self._inputs:
            self._inputs[key] = (super().upload(derivation(self.batch)), derivation)
        return self._inputs[key][0]

    def keep(self, key: Hashable, make: Callable[[], T]) -> T:
        """As `once`, for buffers that are made before the capture and last as long as the graph."""
        return self._kept.once(key, make)

    def workspace(self, needed: Tensor) -> Tensor:
        """`needed`, or one at least as large that another graph has already."""
        if not self._workspaces or self._workspaces[-1].numel() < needed.numel():
            self._workspaces.append(needed)
        return self._workspaces[-1]

    def updatable(self, launch: Callable[[TorchStep], object]) -> None:
        """Calls `launch`, which runs one operator on kept tensors. Each replay calls it again, with its own step."""
        if not self._capturing:
            launch(self)
            return
        stream, updated = self._api.current_stream(), self._api.ExternalEvent()
        updated.wait(stream)
        updated.reset(stream)
        self._api.graph_task_group_begin(stream)
        try:
            launch(self)
        finally:
            handle = self._api.graph_task_group_end(stream)
        self._tasks.append(_Task(launch, handle, updated))

    def capture(self, run: Callable[["GraphStep"], object], stream: Any, pool: Any) -> None:
        """Not through `torch.npu.graph`, which leaves the thread on the side stream if a capture fails."""
        self._api.synchronize(self.device)
        with self._api.stream(stream):
            run(self)  # makes the buffers, since nothing may be uploaded during a capture
            self._api.synchronize(self.device)
            self._made.clear()  # or the graph would read what that pass derived, and never derive it itself
            self._graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            self._capturing = True
            try:
                run(self)
            finally:
                self._graph.capture_end()
        self._made.clear()  # back to the pool, for the other graphs

    def replay(self, batch: Batch, tokens: Tensor, update_stream: Any) -> None:
        """`batch` has the captured shapes. `tokens` are the ids of its first rows, and the rest keep earlier ones."""
        self.tokens[: len(tokens)].copy_(tokens)
        for buffer, derivation in self._inputs.values():
            buffer.copy_(super().upload(derivation(batch)))
        if not self._tasks:
            self._graph.replay()
            return
        self._replayed.synchronize()  # with steps in flight, the last replay may still need its arguments
        self._graph.replay()
        try:
            self._update(TorchStep(batch, self.device), update_stream)
        finally:
            self._replayed.record()

    def _update(self, step: TorchStep, stream: Any) -> None:
        """Runs beside the replay, which goes on a layer at a time as its calls are updated."""
        done = 0
        with self._api.stream(stream):
            try:
                for task in self._tasks:
                    self._api.graph_task_update_begin(stream, task.handle)
                    try:
                        task.launch(step)
                    finally:
                        self._api.graph_task_update_end(stream)
                    task.updated.record(stream)
                    done += 1
            finally:
                for task in self._tasks[done:]:  # after an error, or the device would wait for ever
                    task.updated.record(stream)
