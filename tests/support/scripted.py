"""Backends that answer with the tokens that a test chooses, at a pace that it sets."""

import asyncio
import json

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

    def script_for(self, prompt):
        return self.script

    async def step(self, batch, slots):
        self.rows += [slots.map(lambda column, slot=slot: column[slot].copy()) for slot in batch.changed_slots]
        await asyncio.sleep(self.delay)
        results = []
        for slot in batch.slots[batch.token_sequences[batch.draw_at]].tolist():
            script = self.script_for(slots.token_ids[slot, : slots.prompt_length[slot]])
            token = script[(slots.length[slot] - slots.prompt_length[slot]) % len(script)]
            results.append(SlotResult(slot, [token], [TokenLogprobs(-1.0)] if slots.logprob_count[slot] >= 0 else []))
        return results


class Answering(Scripted):
    """Answers each prompt with `answer(prompt)`, and then ends its turn."""

    def __init__(self, model, answer, **options):
        super().__init__(model, "", **options)
        self.answer, self._scripts = answer, {}

    def script_for(self, prompt):
        if (key := (self.answer, prompt.tobytes())) not in self._scripts:
            text = self.answer(self.tokenizer.decode(prompt, skip_special_tokens=False))
            self._scripts[key] = self.tokenizer.encode(f"{text}<|im_end|>").ids
        return self._scripts[key]


def call_text(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"
