"""The base of every backend that runs the shared model and the shared sampler, a step at a time."""

import logging
import sys
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar, NamedTuple

from ...sampling import Arrays, HostSlots
from ..batch import Batch, SlotResult
from ..checkpoint import open_weights
from ..checkpoint.sentence import SentenceSettings
from ..interface import GENERATION, Backend, BackendOptions, CacheGroup, Capability, Limits, LoadConfig
from ..machine.threads import Worker
from ..model import Decoder, Encoder, Ops
from ..model.architecture import Architecture
from ..model.families import read_architecture
from . import embed, speculation, streaming, windows
from .generate import SCORED_AT_ONCE, Generator
from .lora import AdaptedPass
from .runner import Runner
from .sizing import context_length, plan_cache

__all__ = ["Runner", "StepBackend"]

logger = logging.getLogger(__name__)


class _Plan(NamedTuple):
    """What the settings and the model's small files decide."""

    architecture: Architecture
    pooled: SentenceSettings | None
    length: int

    @property
    def whole_prompts(self) -> bool:
        return self.pooled is not None and embed.needs_whole_prompts(self.pooled, self.architecture)


class StepBackend(Backend):
    """A subclass supplies `probe`, the model's ops and the sampler's arrays. Every feature is composed here."""

    default_max_num_seqs: ClassVar[int] = 256
    default_max_num_batched_tokens: ClassVar[int] = 2048
    honours = frozenset(
        "dtype threads max_num_seqs max_num_batched_tokens max_model_len kv_cache_tokens logits_processors task "
        "attention_window sink_tokens gpu_weights_percent speculation adapters dynamic_adapters".split()
    )

    def __init__(self, options: BackendOptions | None = None) -> None:
        super().__init__(options)
        self._worker = Worker()

    @abstractmethod
    def create_ops(self, config: LoadConfig, architecture: Architecture) -> Ops:
        """Called on the device thread, like the methods below. Import the framework here.

        It is called again for a draft model, and on trial before weights are downloaded, so refuse here what you can.
        """

    @abstractmethod
    def create_arrays(self, ops: Ops) -> Arrays: ...

    def create_decoder(self, config: LoadConfig, architecture: Architecture, ops: Ops, length: int) -> Decoder:
        build = streaming.layer_builder(config, architecture, ops, self.name)
        with open_weights(config.model) as weights:
            if architecture.encoder:
                return Encoder(architecture, weights, ops, length)
            return Decoder(architecture, weights, ops, length, build)

    def create_runner(self, decoder: Decoder, max_tokens: int, max_logit_rows: int) -> Runner:
        return Runner(decoder, max_tokens, max_logit_rows)

    @property
    def name(self) -> str:
        return type(self).__name__.removesuffix("Backend").lower()

    def check_settings(self, config: LoadConfig) -> None:
        """Refuse what needs no device to be seen. Both `check_config` and `load` begin with it."""
        config.refuse_all_but(self.name, self.honours)

    async def check_config(self, config: LoadConfig) -> None:
        await self._worker.run(lambda: self._rehearse(config, self._plan(config)))

    async def load(self, config: LoadConfig) -> Limits:
        return await self._worker.run(lambda: self._load(config))

    async def step(self, batch: Batch, slots: HostSlots) -> Sequence[SlotResult]:
        return await self._worker.run(lambda: self._step(batch, slots))

    async def set_adapters(self, adapters: Mapping[int, Path]) -> None:
        await self._worker.run(lambda: self._forward.load(adapters))

    async def close(self) -> None:
        self._worker.stop()
        for name in ("_runners", "_runner", "_proposer", "_forward", "_advance"):
            vars(self).pop(name, None)

    def _plan(self, config: LoadConfig) -> _Plan:
        self.check_settings(config)
        architecture = read_architecture(config.model)
        pooled = embed.settings_for(config, architecture)
        architecture = windows.narrowed(embed.headless(architecture, pooled), config)
        speculation.check(config, architecture)
        return _Plan(architecture, pooled, context_length(config, architecture.max_length))

    def _rehearse(self, config: LoadConfig, plan: _Plan) -> None:
        """The steps of `_load` that need the device and no weights."""
        ops = self.create_ops(config, plan.architecture)
        streaming.mover_for(config, plan.architecture, ops, self.name)
        if config.kv_cache_tokens and (config.max_model_len or config.attention_window):  # they may contradict
            spans = [(layer.window, layer.sinks) for layer in plan.architecture.layers]
            plan_cache(
                config,
                spans=[(None, 0)] if plan.whole_prompts else spans,
                length=plan.length,
                sequences=1,
                chunk=1,
                block_size=ops.block_size,
                block_bytes=1,
                free=sys.maxsize,
                share=1,
            )

    def _load(self, config: LoadConfig) -> Limits:
        plan = self._plan(config)
        architecture, pooled, length = plan
        max_sequences = config.max_num_seqs or self.default_max_num_seqs
        max_tokens = config.max_num_batched_tokens or self.default_max_num_batched_tokens
        if plan.whole_prompts and max_tokens < length:
            logger.info("this model takes each prompt in one step, so a step has up to %d tokens", length)
            max_tokens = length
        rows = min(max(max_sequences, SCORED_AT_ONCE), max_tokens)

        def load_runner(config: LoadConfig, architecture: Architecture) -> Runner:
            decoder = self.create_decoder(config, architecture, self.create_ops(config, architecture), length)
            return self.create_runner(decoder, max_tokens, rows)

        self._runner = runner = load_runner(config, architecture)
        ops, arrays = runner.decoder.ops, self.create_arrays(runner.decoder.ops)
        self._forward = AdaptedPass(runner)
        self._advance: Callable[[Batch, HostSlots], Sequence[SlotResult]]
        self._proposer = proposer = None if pooled else speculation.create_proposer(config, runner, load_runner)
        self._runners = [runner, *(proposer.runners if proposer else ())]
        limits = self._allocate(config, length, max_sequences, max_tokens, plan.whole_prompts)
        self._forward.load(dict(enumerate(config.adapters.values(), 1)))

        shared = {Capability.CACHE_SALT, Capability.ADAPTERS}
        if pooled:
            embed.warn_of_own_code(config)
            self._advance = embed.Pooler(pooled, runner, self._forward, arrays)
            return replace(limits, capabilities=frozenset({Capability.POOLING, *shared}))
        self._advance = generator = Generator(runner, self._forward, arrays, config.logits_processors)
        if proposer and config.speculation:
            self._advance = speculation.Speculator(
                generator, proposer, ops.rows_per_overhead, limits.max_num_batched_tokens
            )
            limits = replace(limits, lookahead=config.speculation.max_draft)
        return replace(limits, capabilities=GENERATION | shared)

    def _allocate(
        self, config: LoadConfig, length: int, max_sequences: int, max_tokens: int, whole_prompts: bool
    ) -> Limits:
        decoder = self._runner.decoder
        ops, block_bytes = decoder.ops, sum(runner.decoder.block_bytes for runner in self._runners)
        blocks, length, max_tokens = plan_cache(
            config,
            spans=[(None, 0)] if whole_prompts else decoder.windows,
            length=length,
            sequences=max_sequences,
            chunk=max_tokens,
            block_size=ops.block_size,
            block_bytes=block_bytes,
            free=min(runner.free_memory() for runner in self._runners),
            share=ops.cache_share,
        )
        for runner in self._runners:
            runner.allocate(blocks)
        logger.info("KV cache: %d tokens, %.0f MiB", blocks * ops.block_size, blocks * block_bytes / 2**20)
        return Limits(
            vocab_size=decoder.architecture.vocab_size,
            max_model_len=length,
            max_num_seqs=max_sequences,
            max_num_batched_tokens=max_tokens,
            block_size=ops.block_size,
            cache_groups=tuple(CacheGroup(blocks, *span) for span in decoder.windows),
            precision=ops.precision,
            whole_prompts=whole_prompts,
        )

    def _step(self, batch: Batch, slots: HostSlots) -> Sequence[SlotResult]:
        if len(batch.block_copies):
            self._runner.copy_blocks(batch.block_copies)
            if self._proposer:
                self._proposer.copy_blocks(batch.block_copies)
        return self._advance(batch, slots)
