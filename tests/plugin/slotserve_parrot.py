"""An outside backend, written against the public names only. It repeats the prompt."""

from slotserve.backends import Backend, BackendOptions, Limits, Probe, SlotResult


class Parrot(Backend):
    class Options(BackendOptions):
        skip: int = 0

    @classmethod
    def probe(cls):
        return Probe(usable=True, detail="repeats the prompt")

    async def load(self, config):
        return Limits(
            vocab_size=49152, max_model_len=256, max_num_seqs=4, max_num_batched_tokens=1024, capabilities=frozenset()
        )

    async def step(self, batch, slots):
        results = []
        for slot in batch.slots.tolist():
            said = slots.length[slot] - slots.prompt_length[slot]
            results.append(SlotResult(slot, [int(slots.token_ids[slot, said + self.options.skip])]))
        return results
