"""A backend that answers every prompt with the same tokens, at a pace that the test sets."""

import asyncio

import tokenizers

from slotserve.backends import Backend, CacheGroup, Limits, Probe, SlotResult
from slotserve.sampling import TokenLogprobs


class Scripted(Backend):
    def __init__(self, model, text, *, delay=0.0, **limits):
        super().__init__()
        self.tokenizer = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
        self.script, self.delay = self.tokenizer.encode(text).ids, delay
        sizes = {"max_model_len": 8192, "max_num_seqs": 8, "max_num_batched_tokens": 4096, "block_size": 16}
        sizes["vocab_size"] = self.tokenizer.get_vocab_size()
        self.limits = Limits(**{**sizes, "cache_groups": (CacheGroup(4096),), **limits})
        self.rows = []  # a copy of each slot's row, as it was assigned

    @property
    def prompts(self):
        return [
            self.tokenizer.decode(row.token_ids[: row.prompt_length], skip_special_tokens=False) for row in self.rows
        ]

    @classmethod
    def probe(cls):
        return Probe(True, "needs nothing")

    async def load(self, config):
        return self.limits

    async def step(self, batch, slots):
        self.rows += [slots.map(lambda column, slot=slot: column[slot].copy()) for slot in batch.changed_slots]
        await asyncio.sleep(self.delay)
        results = []
        for slot in batch.slots[batch.token_sequences[batch.draw_at]].tolist():
            token = self.script[(slots.length[slot] - slots.prompt_length[slot]) % len(self.script)]
            results.append(SlotResult(slot, [token], [TokenLogprobs(-1.0)] if slots.logprob_count[slot] >= 0 else []))
        return results
