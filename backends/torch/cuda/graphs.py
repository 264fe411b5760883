"""Replays steps as CUDA graphs, which saves launching each kernel from Python."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ...batch import Batch
from ...errors import BackendError, one_line
from ...model import Transformer, Updates
from ...runtime.graphs import checked_graphs, replay_mismatch, through_a_state
from ...runtime.runner import Pass
from ..runner import AcceleratorRunner
from .buckets import Bucket, Buckets
from .recorder import Recorder

if TYPE_CHECKING:
    from ..parallel.collectives import Collectives

logger = logging.getLogger(__name__)

Graphs = dict[Bucket, torch.cuda.CUDAGraph]

CAPTURE_SECONDS = 30.0  # for each kind of graph. Buckets that have none by then run eagerly


class GraphRunner(AcceleratorRunner):
    """Under tensor parallelism, the graphs hold the collectives. Every rank then has the same graphs, or none."""

    def __init__(
        self,
        model: Transformer,
        max_tokens: int,
        max_logit_rows: int,
        collectives: "Collectives | None" = None,
        capturable: bool = True,
    ) -> None:
        """A rank whose model is not `capturable` has this runner only to tell the others so."""
        super().__init__(model, max_tokens, max_logit_rows)
        self.buckets = Buckets(max_tokens, max_logit_rows)
        self.graphs: Graphs = {}
        self._collectives = collectives
        self._capturable = capturable
        self._recorder: Recorder | None = None
        self._measuring = False
        self._has_failed = False  # a failed capture may leave the pool unfit for any more
        # Those that fail, or miss the deadline, leave this plan. So the last graphs never outgrow the measured ones.
        self._plan = {
            "CUDA graphs for decoding": _in_capture_order(self.buckets.decoding),
            "CUDA graphs for prompts and drafts": _in_capture_order(self.buckets.mixed),
        }
        if collectives:
            collectives.before_leaving.append(self._drop_graphs)  # NCCL waits for them to be destroyed

    def free_memory(self) -> int:
        """The graphs captured meanwhile are there only to take up room, so they are not checked."""
        self._measuring = True
        try:
            return super().free_memory()
        finally:
            self._measuring = False

    def allocate(self, blocks: Sequence[int]) -> None:
        self._drop_graphs()
        torch.cuda.empty_cache()  # the old graphs' pool is of no use to anything else until it goes back to the driver
        super().allocate(blocks)
        if not self._on_all_ranks(self._capturable):
            if self._capturable and not self._measuring:
                logger.info("steps run without CUDA graphs, because another rank cannot have them")
            return
        start = time.monotonic()
        recorder = Recorder(self.model, self.buckets, blocks)
        planned, self._plan = self._plan, {}
        for name, buckets in planned.items():
            if not (graphs := self._make(name, recorder, buckets, {})):
                break
            self._plan[name] = list(graphs)
            self.graphs |= graphs
        self._recorder = recorder if self.graphs else None
        if self.graphs and not self._measuring:
            logger.info("%d CUDA graphs captured and checked in %.1f s", len(self.graphs), time.monotonic() - start)

    def forward(self, batch: Batch) -> Tensor:
        bucket = self.buckets.holding(batch)
        if self._recorder and bucket and bucket in self.graphs:
            return self._recorder.replay(self.graphs[bucket], bucket, batch)
        hidden: Tensor = super().forward(batch)
        return hidden

    def pass_of(self, updates: Updates) -> Pass:
        """Its graphs go when it does. Each is made when first needed, so a new adapter stalls no stream for long."""
        eager = super().pass_of(updates)
        recorder = self._recorder
        graphs: Graphs = {}

        def run(batch: Batch) -> Tensor:
            bucket = self.buckets.holding(batch)
            if recorder and recorder is self._recorder and bucket and bucket in self.graphs:
                if bucket not in graphs and not self._has_failed:
                    graphs.update(self._make("CUDA graphs for adapters", recorder, [bucket], updates))
                if bucket in graphs:
                    return recorder.replay(graphs[bucket], bucket, batch)
            hidden: Tensor = eager(batch)
            return hidden

        return run

    def _make(self, name: str, recorder: Recorder, buckets: list[Bucket], updates: Updates) -> Graphs:
        """Graphs for those buckets, or none at all if one of them fails."""
        capture = partial(self._capture, name, recorder, buckets, updates)
        mismatch = partial(self._mismatch, recorder, updates)
        graphs = checked_graphs(name, capture, mismatch, self._on_all_ranks)
        self._has_failed |= graphs is None
        return graphs or {}

    def _capture(self, name: str, recorder: Recorder, buckets: list[Bucket], updates: Updates) -> Graphs:
        graphs: Graphs = {}
        deadline = time.monotonic() + CAPTURE_SECONDS
        for bucket in buckets:
            if graphs and not self._on_all_ranks(time.monotonic() < deadline):
                logger.warning("there was time for only %d of the %d %s", len(graphs), len(buckets), name)
                break
            with self._trying(recorder, bucket):
                recorder.warm_up(bucket, updates)
            try:
                graphs[bucket] = recorder.capture(bucket, updates)
            finally:
                captured_by_all = self._on_all_ranks(bucket in graphs)
            if not captured_by_all:
                raise RuntimeError("another rank's capture failed")
        return graphs

    def _mismatch(self, recorder: Recorder, updates: Updates, graphs: Graphs) -> str | None:
        if self._measuring:
            return None
        problems = []
        for bucket, graph in graphs.items():
            trial = recorder.trial(bucket)
            if updates:  # every other sequence takes the first adapter
                trial = replace(trial, adapters=(1 - trial.slots % 2).astype(np.int32))
            replay = through_a_state(self.model, partial(recorder.replay, graph, bucket))
            eager = through_a_state(self.model, partial(recorder.run_eagerly, bucket=bucket, updates=updates))
            with self._trying(recorder, bucket):
                problems.append(replay_mismatch([trial], replay, eager, lambda hidden: hidden.float().cpu().numpy()))
        return next(filter(None, problems), None)

    def _on_all_ranks(self, holds: bool) -> bool:
        return self._collectives.on_all_ranks(holds, self.device) if self._collectives else holds

    @contextmanager
    def _trying(self, recorder: Recorder, bucket: Bucket) -> Iterator[None]:
        """Goes round each run of a trial. Once `allocate` has returned, the cache is in use."""
        try:
            with recorder.cache_kept(bucket) if recorder is self._recorder else nullcontext():
                yield
        except Exception as error:
            if self._collectives:  # this rank cannot fall back, since the others are waiting for it in a collective
                raise BackendError(f"a trial step for the CUDA graphs failed: {one_line(error)}") from error
            raise

    def _drop_graphs(self) -> None:
        self.graphs = {}
        self._recorder = None


def _in_capture_order(buckets: list[Bucket]) -> list[Bucket]:
    """The largest, so that the rest fit in memory that the pool already has. Then the small, which gain the most."""
    return [buckets[-1], *buckets[:-1]]
