"""The base of every backend that runs the shared model and the shared sampler, a step at a time."""

import logging
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from ..sampling import Arrays, HostSlots, Sampler, TokenLogprobs
from .batch import Batch, Ints, SlotResult
from .checkpoint import Architecture, open_weights, read_architecture
from .interface import Backend, BackendOptions, CacheGroup, Limits, LoadConfig
from .model import Decoder, Ops
from .sizing import context_length, plan_cache
from .worker import Worker

logger = logging.getLogger(__name__)

_SCORED_AT_ONCE = 64  # bounds the logits held for prompt logprobs


class Runner:
    """Runs a decoder op by op. Subclass it to replay recorded steps, or to measure a step's memory."""

    def __init__(self, decoder: Decoder, max_tokens: int, max_logit_rows: int) -> None:
        self.decoder = decoder
        self.max_tokens = max_tokens
        self.max_logit_rows = max_logit_rows

    def free_memory(self) -> int:
        """Bytes left for the KV cache, once the largest step has room."""
        return self.decoder.ops.free_memory()

    def allocate(self, blocks: int) -> None:
        self.decoder.allocate(blocks)

    def forward(self, batch: Batch) -> Any:
        """Hidden states, a row per token."""
        return self.decoder.forward(self.decoder.ops.prepare(batch))

    def logits(self, hidden: Any, rows: Ints) -> Any:
        """Float32 logits for some rows of `hidden`. They need only last until the next call."""
        ops = self.decoder.ops
        return ops.to_float(self.decoder.logits(ops.select(hidden, rows)))


class StepBackend(Backend):
    """A subclass supplies `probe`, the model's ops and the sampler's arrays."""

    default_max_num_seqs: ClassVar[int] = 256
    default_max_num_batched_tokens: ClassVar[int] = 2048

    def __init__(self, options: BackendOptions | None = None) -> None:
        super().__init__(options)
        self._worker = Worker()
        self._sampler: Sampler | None = None

    @abstractmethod
    def create_ops(self, config: LoadConfig, architecture: Architecture) -> Ops:
        """Called on the device thread, like the two methods below. Import the framework here."""

    @abstractmethod
    def create_arrays(self, ops: Ops) -> Arrays: ...

    def create_runner(self, decoder: Decoder, max_tokens: int, max_logit_rows: int) -> Runner:
        return Runner(decoder, max_tokens, max_logit_rows)

    async def load(self, config: LoadConfig) -> Limits:
        return await self._worker.run(lambda: self._load(config))

    async def step(self, batch: Batch, slots: HostSlots) -> Sequence[SlotResult]:
        return await self._worker.run(lambda: self._step(batch, slots))

    async def close(self) -> None:
        self._worker.stop()
        self._sampler = None
        vars(self).pop("_runner", None)

    def _load(self, config: LoadConfig) -> Limits:
        architecture = read_architecture(config.model)
        length = context_length(config, architecture.max_length)
        max_sequences = config.max_num_seqs or self.default_max_num_seqs
        max_tokens = config.max_num_batched_tokens or self.default_max_num_batched_tokens
        ops = self.create_ops(config, architecture)
        with open_weights(config.model) as weights:
            decoder = Decoder(architecture, weights, ops, length)
        self._runner = self.create_runner(decoder, max_tokens, min(max(max_sequences, _SCORED_AT_ONCE), max_tokens))
        self._arrays = self.create_arrays(ops)
        self._processors = config.logits_processors

        blocks, length = plan_cache(
            config,
            length=length,
            sequences=max_sequences,
            block_size=ops.block_size,
            block_bytes=decoder.block_bytes,
            free=self._runner.free_memory(),
            share=ops.cache_share,
        )
        self._runner.allocate(blocks)
        logger.info("KV cache: %d tokens, %.0f MiB", blocks * ops.block_size, blocks * decoder.block_bytes / 2**20)
        return Limits(
            vocab_size=architecture.vocab_size,
            max_model_len=length,
            max_num_seqs=max_sequences,
            max_num_batched_tokens=max_tokens,
            block_size=ops.block_size,
            cache_groups=tuple(CacheGroup(blocks, window) for window in decoder.windows),
            precision=ops.precision,
        )

    def _step(self, batch: Batch, slots: HostSlots) -> list[SlotResult]:
        if self._sampler is None:
            self._sampler = Sampler(self._arrays, slots, self._processors)
        token_slots = batch.slots[batch.token_sequences]
        self._sampler.sync(batch.changed_slots, token_slots, batch.positions, batch.tokens)
        self._sampler.grammars.seat(batch.changed_slots.tolist(), batch.grammars)
        hidden = self._runner.forward(batch)

        scored: dict[int, list[TokenLogprobs]] = {}
        for rows in _slices(batch.score_at, _SCORED_AT_ONCE):
            entries = self._sampler.score(
                self._runner.logits(hidden, rows), token_slots[rows], batch.positions[rows] + 1
            )
            for slot, entry in zip(token_slots[rows].tolist(), entries, strict=True):
                scored.setdefault(slot, []).append(entry)

        results = []
        if len(rows := batch.draw_at):
            drawn = self._sampler.sample(
                self._runner.logits(hidden, rows), token_slots[rows], batch.positions[rows] + 1
            )
            for row, slot in enumerate(token_slots[rows].tolist()):
                logprobs = [drawn.logprobs[row]] if row in drawn.logprobs else []
                error = drawn.failed.get(row)
                results.append(SlotResult(slot, [drawn.tokens[row]], logprobs, scored.pop(slot, ()), error=error))
        return results + [SlotResult(slot, prompt_logprobs=entries) for slot, entries in scored.items()]


def _slices(rows: Ints, size: int) -> Iterator[Ints]:
    return (rows[start : start + size] for start in range(0, len(rows), size))
