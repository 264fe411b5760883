"""Loads a model, and composes on it every feature that the settings ask for. It runs on the device thread."""

import logging
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import ClassVar, NamedTuple, Protocol

from ...sampling import Arrays, HostSlots
from ..batch import Batch, SlotResult
from ..interface import GENERATION, Capability, Limits, LoadConfig
from ..model import Architecture, Ops, Window
from . import embed, overlap, speculation, streaming
from .allocation import allocate
from .generate import SCORED_AT_ONCE, Finish, Generator
from .images import Vision, load_vision, plan_vision, with_images
from .lora import AdaptedPass
from .plan import ModelPlan
from .runner import Runner
from .sizing import CacheRoom, plan_cache
from .transfer import Transfer, with_transfer

logger = logging.getLogger(__name__)


class StepSizes(NamedTuple):
    """The most that a runner is asked for."""

    length: int  # of a context
    max_tokens: int
    max_logit_rows: int


class Loaded(NamedTuple):
    runners: Sequence[Runner]  # the model's, and then any draft model's
    forward: AdaptedPass
    launch: Callable[[Batch, HostSlots], Finish]
    transfer: Transfer
    vision: Vision | None = None


class Device(Protocol):
    """What loading takes of a `StepBackend`."""

    default_max_num_seqs: ClassVar[int]
    default_max_num_batched_tokens: ClassVar[int]

    @property
    def name(self) -> str: ...

    def create_ops(self, config: LoadConfig, architecture: Architecture) -> Ops: ...

    def create_arrays(self, ops: Ops) -> Arrays: ...

    def free_memory(self, config: LoadConfig, architecture: Architecture) -> int: ...

    def runs_ahead(self) -> bool: ...

    def load_runner(
        self, config: LoadConfig, architecture: Architecture, windows: Sequence[Window], sizes: StepSizes
    ) -> Runner: ...


def rehearse(device: Device, config: LoadConfig, plan: ModelPlan) -> None:
    """The steps of `assemble` that need the device and no weights."""
    ops = device.create_ops(config, plan.architecture)
    if config.gpu_weights_percent != 1:
        streaming.require_mover(plan.architecture, ops, device.name)
    # These flags may contradict each other. With several groups, that depends on the sizes of their blocks.
    if config.kv_cache_tokens and (config.max_model_len or config.attention_window) and len(plan.held_windows) == 1:
        plan_cache(
            config,
            windows=plan.held_windows,
            length=plan.length,
            sequences=1,
            max_tokens=1,
            block_size=ops.block_size,
            rooms=[CacheRoom(sys.maxsize, (1,))],
            share=1,
        )


def assemble(device: Device, config: LoadConfig, plan: ModelPlan) -> tuple[Loaded, Limits]:
    config = speculation.settled(config, plan.architecture)
    max_sequences = config.max_num_seqs or device.default_max_num_seqs
    max_tokens = config.max_num_batched_tokens or device.default_max_num_batched_tokens
    if plan.whole_prompts and max_tokens < plan.length:
        logger.info("this model takes each prompt in one step, so a step has up to %d tokens", plan.length)
        max_tokens = plan.length
    vision_spec = plan_vision(config, plan)
    overrun = 0 if isinstance(vision_spec, str) else vision_spec.two_way_tokens
    sizes = StepSizes(plan.length, max_tokens + overrun, min(max(max_sequences, SCORED_AT_ONCE), max_tokens))

    def load_runner(config: LoadConfig, architecture: Architecture) -> Runner:
        return device.load_runner(config, architecture, plan.architecture.windows, sizes)

    spared = None
    if (share := config.gpu_memory_utilization) is not None:
        spared = int((1 - share) * device.free_memory(config, plan.architecture))
    runner = load_runner(config, plan.architecture)
    ops = runner.model.ops
    arrays = device.create_arrays(ops)
    vision_or_reason = load_vision(vision_spec, config, plan, ops)
    vision = vision_or_reason if isinstance(vision_or_reason, Vision) else None
    proposer = None if plan.pooling else speculation.create_proposer(config, runner, load_runner)
    runners = [runner, *(proposer.runners if proposer else ())]
    limits = allocate(config, plan, runners, max_sequences, spared)
    steps_in_flight = overlap.steps_in_flight(config, plan, arrays, by_default=device.runs_ahead())
    limits = replace(limits, steps_in_flight=steps_in_flight, pipelined=config.pipeline_parallel_size > 1)
    limits = with_transfer(limits, config, plan, runner)
    transfer = Transfer(runners, limits)
    forward = AdaptedPass(runner, vision)
    forward.load(dict(enumerate(config.adapters.values(), 1)))

    if plan.pooling:
        embed.warn_of_own_code(config)
        launch = _at_once(embed.Pooler(plan.pooling, runner, forward, arrays))
        capabilities = frozenset({Capability.POOLING, Capability.CACHE_SALT, Capability.ADAPTERS})
        return Loaded(runners, forward, launch, transfer), replace(limits, capabilities=capabilities)
    generator = Generator(runner, forward, arrays, config.logits_processors)
    launch = generator.launch
    limits = with_images(
        replace(limits, capabilities=GENERATION | {Capability.ADAPTERS, Capability.TOKEN_RULES}),
        vision_or_reason,
        max_tokens,
    )
    if proposer and config.speculation:
        overhead, budget = ops.step_overhead_tokens, limits.max_num_batched_tokens - limits.image_overrun
        launch = _at_once(speculation.Speculator(generator, proposer, overhead, budget))
        limits = replace(limits, lookahead=config.speculation.max_draft)
    return Loaded(runners, forward, launch, transfer, vision), limits


def _at_once(step: Callable[[Batch, HostSlots], Sequence[SlotResult]]) -> Callable[[Batch, HostSlots], Finish]:
    """The launch of a step that does its own waiting."""

    def launch(batch: Batch, slots: HostSlots) -> Finish:
        results = step(batch, slots)
        return lambda: results

    return launch
