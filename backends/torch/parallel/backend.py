"""The base of the backends that can split a model, which are those built on torch."""

import asyncio
import contextlib
import logging
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NoReturn

from ....sampling import HostSlots
from ...batch import Batch, SlotResult
from ...checkpoint import open_weights
from ...errors import BackendError, StartupError
from ...interface import Capability, Limits, LoadConfig
from ...machine import host
from ...machine.ranks import RankInfo, torchrun_rank
from ...model import Decoder, Ops
from ...model.architecture import Architecture
from ...model.families import read_architecture
from ...runtime.backend import StepBackend
from ...runtime.runner import Runner
from . import linking
from .follower import Follower
from .layout import Layout
from .leader import LeadRunner
from .messages import Join, Load, Loaded, Stop
from .team import Team

if TYPE_CHECKING:
    from .collectives import Store
    from .shard import Shard

logger = logging.getLogger(__name__)

_LEAVE_SECONDS = 5


class ParallelBackend(StepBackend):
    """With one rank, this is a plain `StepBackend`."""

    honours = StepBackend.honours | {"tensor_parallel_size", "pipeline_parallel_size", "expert_parallel"}

    _seat = RankInfo()
    _team: Team | None = None  # only on rank 0 of several
    _store: "Store | None" = None
    _joined: "Shard | None" = None

    @abstractmethod
    def open_device(self, config: LoadConfig, seat: RankInfo) -> None:
        """Import the framework and select the seat's device. Called first, on the thread that will use it."""

    @abstractmethod
    def create_device_ops(self, config: LoadConfig, architecture: Architecture) -> Ops:
        """As `create_ops`, for this rank's part of the model."""

    @abstractmethod
    def create_device_runner(self, decoder: Decoder, max_tokens: int, max_logit_rows: int) -> Runner:
        """As `create_runner`, for this rank's part of the model."""

    def require_device(self, seat: RankInfo) -> None:
        """Raise `StartupError` if another rank of this host would find no device. Called after `open_device`."""

    async def check_config(self, config: LoadConfig) -> None:
        await self._worker.run(lambda: self._plan(config))  # before the framework, which is slow to import
        ranks = Layout.of(config).ranks
        seat = torchrun_rank() or RankInfo(0, ranks, 0, ranks)
        await self._worker.run(lambda: self.take_seat(config, seat))
        await self._worker.run(lambda: self.require_device(replace(seat, local_rank=seat.local_ranks - 1)))
        await super().check_config(config)

    async def load(self, config: LoadConfig) -> Limits:
        layout = Layout.of(config)
        await self._worker.run(lambda: self._plan(config))  # before the framework is imported, or a rank started
        if layout.ranks == 1:
            await self._worker.run(lambda: self.take_seat(config, RankInfo()))
            return await super().load(config)
        self._team = team = Team()
        try:
            await team.unless_lost(self._gather(config, team))
            limits = await team.unless_lost(super().load(config))
        except BackendError as error:
            raise StartupError(str(error)) from None
        return replace(limits, capabilities=limits.capabilities - {Capability.ADAPTERS})

    def follow(self, config: LoadConfig, seat: RankInfo) -> NoReturn:
        self.check_settings(config)
        self.take_seat(config, seat)

        from .collectives import torchrun_store

        store = torchrun_store()
        Follower(linking.reach_leader(store, seat)).run(self, config, seat, store)

    async def step(self, batch: Batch, slots: HostSlots) -> Sequence[SlotResult]:
        step = super().step(batch, slots)
        return await (self._team.unless_lost(step) if self._team else step)

    async def failure(self) -> None:
        if self._team:
            raise BackendError(await asyncio.shield(self._team.lost))
        await super().failure()

    async def close(self) -> None:
        try:
            if self._team and self._joined:
                with contextlib.suppress(asyncio.TimeoutError):  # a device may be stuck
                    await asyncio.wait_for(self._worker.run(self._leave), _LEAVE_SECONDS)
        finally:
            if self._team:
                await asyncio.to_thread(self._team.disband)
            self._store = self._joined = None
            await super().close()

    def create_ops(self, config: LoadConfig, architecture: Architecture) -> Ops:
        if self._seat.ranks > 1:
            architecture = Layout.of(config, self._seat.rank).narrowed(architecture)
        return self.create_device_ops(config, architecture)

    def create_decoder(self, config: LoadConfig, architecture: Architecture, ops: Ops, length: int) -> Decoder:
        if self._team is None:
            return super().create_decoder(config, architecture, ops, length)
        self._team.tell(Load(architecture, length, config.commit))
        return self.load_shard(config, architecture, ops, length)

    def create_runner(self, decoder: Decoder, max_tokens: int, max_logit_rows: int) -> Runner:
        local = self.create_device_runner(decoder, max_tokens, max_logit_rows)
        return self._lead(local, self._team) if self._team else local

    def take_seat(self, config: LoadConfig, seat: RankInfo) -> None:
        self._seat = seat
        if seat.ranks > 1 and config.threads is None:
            config = replace(config, threads=max(host.usable_cores() // seat.local_ranks, 1))
        self.open_device(config, seat)

    def load_shard(self, config: LoadConfig, architecture: Architecture, ops: Ops, length: int) -> "Shard":
        from .shard import Shard

        with open_weights(config.model) as weights:
            return Shard(architecture, weights, ops, length, Layout.of(config, self._seat.rank))

    def terms(self, shard: "Shard") -> str:
        """What every rank must have in common. Under torchrun, each host has its own command line and devices."""
        layout, ops = shard.layout, shard.ops
        experts = " with whole experts" if layout.whole_experts else ""
        return (
            f"{layout.stages} stage(s) of {layout.width} rank(s){experts}, "
            f"on {ops.device.type} in {ops.precision}, with blocks of {ops.block_size}"
        )

    def memory_sharers(self, shard: "Shard") -> int:
        return self._seat.local_ranks if shard.ops.device.type == "cpu" else 1

    def check_settings(self, config: LoadConfig) -> None:
        super().check_settings(config)
        layout, seat = Layout.of(config), torchrun_rank()
        if seat and seat.ranks != layout.ranks:
            raise StartupError(
                f"torchrun has started {seat.ranks} ranks, but --tensor-parallel-size times "
                f"--pipeline-parallel-size is {layout.ranks}; make them equal"
            )
        if layout.ranks == 1 and not layout.whole_experts:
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

    async def _gather(self, config: LoadConfig, team: Team) -> None:
        if seat := torchrun_rank():
            await self._worker.run(lambda: self._await_followers(config, seat, team))
            return
        ranks, plain = Layout.of(config).ranks, replace(config, logits_processors=())
        for rank in range(1, ranks):
            team.spawn((type(self), self.options, plain, RankInfo(rank, ranks, rank, ranks)))
        await self._worker.run(lambda: self.take_seat(config, RankInfo(0, ranks, 0, ranks)))

    def _await_followers(self, config: LoadConfig, seat: RankInfo, team: Team) -> None:
        self.take_seat(config, seat)

        from .collectives import torchrun_store

        self._store = torchrun_store()
        for link in linking.accept_followers(self._store, seat):
            team.add(link)

    def _lead(self, local: Runner, team: Team) -> Runner:
        """The ranks join only once all have loaded, so that none waits in a collective for one that could not."""
        from .collectives import host_store
        from .shard import Shard

        shard, loaded = local.decoder, team.hear(Loaded)
        assert isinstance(shard, Shard)
        terms = self.terms(shard)
        for rank, reply in enumerate(loaded, 1):
            if reply.terms != terms:
                raise StartupError(f"rank {rank} has {reply.terms}, and rank 0 {terms}; give every host the same flags")
        port = None
        if self._store is None:
            self._store = store = host_store()
            port = store.port
        team.tell(Join(port, local.max_tokens, local.max_logit_rows))
        self._joined = shard
        shard.collectives.join(self._store, shard.ops.device)
        logger.info("the model is split into %s", terms)
        sizes = [reply.block_bytes for reply in loaded]
        return LeadRunner(local, team, shard.layout.width, sizes, self.memory_sharers(shard))

    def _leave(self) -> None:
        if self._team and self._joined:
            with contextlib.suppress(BackendError):
                self._team.tell(Stop())
            self._joined.collectives.leave()
