"""An outside backend, written against the names of release 0.1.0. It stands for code that we cannot edit.

Its next token is a letter chosen by the sum of the context, which it reads back from a paged cache of its own. So a
change in what a batch's positions, tables or copies mean changes its answers.
"""

import numpy as np

from slotserve.backends import (
    Backend,
    BackendError,
    BackendOptions,
    CacheGroup,
    Capability,
    CheckpointError,
    Limits,
    Probe,
    SlotResult,
)
from slotserve.sampling import TokenLogprobs

BLOCK, BLOCKS = 4, 64
LETTER_A = 73  # in the plain checkpoint's vocabulary
REFUSED_SEED, FATAL_SEED = 400, 503


class Adder(Backend):
    class Options(BackendOptions):
        shift: int = 0

    @classmethod
    def probe(cls):
        return Probe(True, "adds up the context")

    async def load(self, config):
        config.refuse("adder", "quantization", "speculation")
        if not (config.model / "config.json").exists():
            raise CheckpointError("the adder needs a config.json")
        self.cache = np.zeros((BLOCKS + 1, BLOCK), np.int64)
        self.adapters = dict(enumerate(config.adapters.values(), 1))
        return Limits(
            vocab_size=967,
            max_model_len=128,
            max_num_seqs=config.max_num_seqs or 4,
            max_num_batched_tokens=7,
            block_size=BLOCK,
            cache_groups=(CacheGroup(BLOCKS),),
            capabilities=frozenset({Capability.SEED, Capability.LOGPROBS, Capability.ADAPTERS}),
        )

    async def set_adapters(self, adapters):
        self.adapters = dict(adapters)

    async def step(self, batch, slots):
        for _, source, target in batch.block_copies.reshape(-1, 3):
            self.cache[target] = self.cache[source]
        self.cache.flat[batch.cache_entries(0, BLOCK)] = batch.tokens
        return [self._draw(batch, slots, index) for index in batch.draw_at]

    def _draw(self, batch, slots, index):
        sequence, slot = batch.token_sequences[index], int(batch.token_slots[index])
        if slots.seed[slot] == FATAL_SEED:
            raise BackendError("the adder broke")
        if slots.seed[slot] == REFUSED_SEED:
            return SlotResult(slot, error="the adder refuses this seed", caller_at_fault=True)
        context = self.cache[batch.block_tables[0, sequence]].ravel()[: batch.context_lengths[sequence]]
        total = context.sum() + self.options.shift + slots.choice[slot]
        if number := batch.token_adapters[index]:
            total += len(self.adapters[number].name)
        logprobs = [TokenLogprobs(-0.5)] if slots.logprob_count[slot] >= 0 else []
        return SlotResult(slot, [LETTER_A + int(total) % 26], logprobs)

    def release(self, slot):
        print("the adder released a slot", flush=True)

    async def close(self):
        print("the adder closed", flush=True)
