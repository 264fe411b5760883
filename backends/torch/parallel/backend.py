"""The base of the backends that can split a model, which are those built on torch."""

import asyncio
import contextlib
import json
import logging
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NoReturn, TypeVar

from ....sampling import HostSlots
from ...batch import Batch, SlotResult
from ...checkpoint import open_weights, read_config
from ...errors import BackendError, StartupError
from ...interface import Capability, Limits, LoadConfig
from ...machine import host
from ...machine.ranks import RankInfo, torchrun_rank
from ...machine.threads import Worker
from ...model import Architecture, DecoderSpec, Window
from ...model.families import read_architecture
from ...runtime.assembly import StepSizes
from ...runtime.backend import StepBackend
from ...runtime.runner import Runner
from . import linking
from .follower import Follower
from .followers import Followers
from .holdings import Shards
from .layout import Layout
from .leader import LeadRunner
from .messages import Join, Load, Loaded, Stop

if TYPE_CHECKING:
    from .collectives import Store
    from .stage import Stage

R = TypeVar("R")

logger = logging.getLogger(__name__)

_LEAVE_SECONDS = 5


class ParallelBackend(StepBackend):
    """With one rank, this is a plain `StepBackend`. With several, `create_ops` and `create_runner` run on each."""

    honours = StepBackend.honours | {
        "async_scheduling",
        "quantization",
        "tensor_parallel_size",
        "pipeline_parallel_size",
        "expert_parallel",
        "decode_context_parallel_size",
        "cp_kv_cache_interleave_size",
    }

    _rank = RankInfo()
    _followers: Followers | None = None  # only on rank 0 of several
    _store: "Store | None" = None
    _joined: "Stage | None" = None
    _arrivals: Worker | None = None  # where stages overlap, it waits for batches to come back from the last

    @property
    @abstractmethod
    def block_size(self) -> int:
        """The tokens that one rank holds in a KV block."""

    @abstractmethod
    def open_device(self, config: LoadConfig, rank: RankInfo) -> None:
        """Import the framework and select the rank's device. Called first, on the thread that will use it."""

    def require_device(self, rank: RankInfo) -> None:
        """Raise `StartupError` if another rank of this host would find no device. Called after `open_device`."""

    async def check_config(self, config: LoadConfig) -> None:
        await self._start_up(lambda: self._plan(config))  # before the framework, which is slow to import
        ranks = Layout.of(config).world_size
        rank = torchrun_rank() or RankInfo(0, ranks, 0, ranks)
        await self._start_up(lambda: self.open_rank(config, rank))
        await self._start_up(lambda: self.require_device(replace(rank, local_rank=rank.local_ranks - 1)))
        await super().check_config(config)

    async def load(self, config: LoadConfig) -> Limits:
        await self._start_up(lambda: self._plan(config))  # before the framework is imported, or a rank started
        if Layout.of(config).world_size == 1:
            await self._start_up(lambda: self.open_rank(config, RankInfo()))
            return await super().load(config)
        self._followers = followers = Followers()
        try:
            await followers.unless_lost(self._start_followers(config, followers))
            limits = await followers.unless_lost(super().load(config))
        except BackendError as error:
            raise StartupError(str(error)) from None
        if limits.pipelined and limits.steps_in_flight > 1:
            self._arrivals = Worker("slotserve-pipeline")
        return replace(limits, capabilities=limits.capabilities - {Capability.ADAPTERS})

    def follow(self, config: LoadConfig, seat: RankInfo) -> NoReturn:
        self.check_settings(config)
        self.open_rank(config, seat)

        from .collectives import torchrun_store

        store = torchrun_store()
        Follower(linking.reach_leader(store, seat)).run(self, config, seat, store)

    async def step(self, batch: Batch, slots: HostSlots) -> Sequence[SlotResult]:
        step = self._pipelined_step(batch, slots) if self._arrivals else super().step(batch, slots)
        return await (self._followers.unless_lost(step) if self._followers else step)

    async def failure(self) -> None:
        checks = super().failure()
        await (self._followers.unless_lost(checks) if self._followers else checks)

    async def close(self) -> None:
        try:
            if self._followers and self._joined:
                with contextlib.suppress(asyncio.TimeoutError):  # a device may be stuck
                    await asyncio.wait_for(self._worker.run(self._leave), _LEAVE_SECONDS)
        finally:
            if self._followers:
                await asyncio.to_thread(self._followers.shut_down)
            if self._arrivals:
                self._arrivals.stop()
            self._store = self._joined = self._arrivals = None
            await super().close()

    def load_runner(
        self, config: LoadConfig, architecture: Architecture, windows: Sequence[Window], sizes: StepSizes
    ) -> Runner:
        if self._followers is None:
            return super().load_runner(config, architecture, windows, sizes)
        self._followers.broadcast(
            Load(
                config=json.dumps(read_config(config.model).values).encode(),
                commit=config.commit,
                length=sizes.length,
                attention_window=config.attention_window,
                sink_tokens=config.sink_tokens,
                has_head=architecture.gives_logits,
            )
        )
        stage = self.load_stage(config, architecture, sizes.length)
        local = self.create_runner(stage, sizes.max_tokens, sizes.max_logit_rows)
        holdings = [reply.holding for reply in self._join(stage, self._followers, sizes)]
        shards = Shards(stage.layout, stage.ops.block_size, holdings)
        return LeadRunner(local, stage, self._followers, self._rank.local_ranks, shards)

    def open_rank(self, config: LoadConfig, rank: RankInfo) -> None:
        """Makes this process that rank, with its device and its share of the host's cores."""
        self._rank = rank
        if rank.ranks > 1 and config.threads is None:
            config = replace(config, threads=max(host.usable_cores() // rank.local_ranks, 1))
        self.open_device(config, rank)

    def load_stage(self, config: LoadConfig, architecture: Architecture, length: int) -> "Stage":
        """Reads this rank's part of the model."""
        from ..ops import TorchOps
        from .collectives import Collectives
        from .loader import ShardLoader
        from .stage import Stage

        ops = self.create_ops(config, architecture)
        assert isinstance(ops, TorchOps)
        assert isinstance(architecture, DecoderSpec)
        collectives = Collectives(Layout.of(config, self._rank.rank))
        with open_weights(config.model) as weights:
            loader = ShardLoader(weights, ops, length, architecture.windows, collectives)
            stage = Stage(architecture, loader)
        if self._rank.rank == 0:  # the others' shares are alike
            loader.report_widening()
        return stage

    def check_settings(self, config: LoadConfig) -> None:
        super().check_settings(config)
        layout = Layout.of(config)
        if (rank := torchrun_rank()) and rank.ranks != layout.world_size:
            raise StartupError(
                f"torchrun has started {rank.ranks} ranks, but --tensor-parallel-size times "
                f"--pipeline-parallel-size is {layout.world_size}; make them equal"
            )
        layout.check_interleave(self.block_size)
        if layout.world_size == 1 and not layout.expert_parallel and layout.dcp_size == 1:
            return
        layout.check(read_architecture(config.model))
        unsplittable = {
            "--lora-modules": config.adapters,
            "--lora-dir": config.dynamic_adapters,
            "--gpu-weights-percent": config.gpu_weights_percent != 1,
            f"--speculative {config.speculation and config.speculation.kind}": (
                config.speculation and config.speculation.path
            ),
        }
        for flag, asked in unsplittable.items():
            if asked:
                raise StartupError(f"{flag} does not work on a model that is split across devices; leave it out")

    def _in_turn(self, call: Callable[[], R]) -> "asyncio.Future[R]":
        """With followers, a step is queued from a task of its own. So this is too, or it would overtake that step."""

        async def queue() -> R:
            return await self._worker.run(call)

        return asyncio.ensure_future(queue()) if self._followers else super()._in_turn(call)

    async def _pipelined_step(self, batch: Batch, slots: HostSlots) -> Sequence[SlotResult]:
        """While the later stages have the batch, the device thread is free to start or finish others."""
        runner = self.loaded.runners[0]
        assert isinstance(runner, LeadRunner)
        assert self._arrivals is not None
        copied = replace(batch, block_copies=batch.block_copies[:0])

        def start() -> Callable[[], None]:
            if len(batch.block_copies):
                runner.copy_blocks(batch.block_copies)
            return runner.start(copied)

        await self._arrivals.run(await self._worker.run(start))
        return await super().step(copied, slots)

    async def _start_followers(self, config: LoadConfig, followers: Followers) -> None:
        if rank := torchrun_rank():
            await self._start_up(lambda: self._accept_followers(config, rank, followers))
            return
        ranks = Layout.of(config).world_size
        picklable = replace(config, logits_processors=())
        for number in range(1, ranks):
            followers.spawn((type(self), self.options, picklable, RankInfo(number, ranks, number, ranks)))
        await self._start_up(lambda: self.open_rank(config, RankInfo(0, ranks, 0, ranks)))

    def _accept_followers(self, config: LoadConfig, rank: RankInfo, followers: Followers) -> None:
        self.open_rank(config, rank)

        from .collectives import torchrun_store

        self._store = torchrun_store()
        for link in linking.accept_followers(self._store, rank):
            followers.add(link)

    def _join(self, stage: "Stage", followers: Followers, sizes: StepSizes) -> list[Loaded]:
        """Forms the process group. All load first, so that none waits in a collective for one that could not."""
        from .collectives import host_store

        replies = [Loaded(stage.summary, stage.part_kinds, stage.holding), *followers.gather(Loaded)]
        for rank, reply in enumerate(replies):
            if reply.summary != stage.summary:
                raise StartupError(
                    f"rank {rank} has {reply.summary}, and rank 0 {stage.summary}; give every host the same flags"
                )
            first = rank - rank % stage.layout.dcp_size
            if reply.part_kinds != replies[first].part_kinds:
                raise StartupError(
                    f"ranks {first} and {rank} share contexts, and only one of them has the fused attention; "
                    "set option fused=false on every host"
                )
        port = None
        if self._store is None:
            self._store = store = host_store()
            port = store.port
        followers.broadcast(Join(port, sizes.max_tokens, sizes.max_logit_rows))
        self._joined = stage
        stage.collectives.join(self._store, stage.ops.device)
        logger.info("the model is split into %s", stage.summary)
        return replies

    def _leave(self) -> None:
        if self._followers and self._joined:
            with contextlib.suppress(BackendError):
                self._followers.broadcast(Stop())
            self._joined.collectives.leave()
