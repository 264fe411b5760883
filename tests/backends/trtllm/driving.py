"""The backend, driven one step at a time."""

import asyncio
from contextlib import asynccontextmanager

import numpy as np

from slotserve.backends import Batch, LoadConfig
from slotserve.backends.trtllm import TrtllmBackend, TrtllmOptions
from slotserve.sampling import SamplingParams, SlotBuffer

PROMPT = [30, 31, 32, 33]


def trtllm(**options):
    return TrtllmBackend(TrtllmOptions(**options))


class Driver:
    """Plays the engine's part, so that a test can choose what happens between two steps."""

    def __init__(self, backend, limits):
        self.backend, self.limits = backend, limits
        self.slots = SlotBuffer.allocate(4, limits.max_model_len)
        self._changed, self._grammars, self._salts = [], {}, {}

    def seat(
        self, slot, prompt=PROMPT, *, adapter=0, grammar=None, salt=None, end_ids=(), choice=0, output=(), **values
    ):
        params = SamplingParams(**{"temperature": 0, "max_tokens": 8, **values})
        self.slots.assign(
            slot, params, [*prompt, *output], prompt_length=len(prompt), end_ids=frozenset(end_ids), choice=choice
        )
        self.slots.adapter[slot] = adapter
        self._changed.append(slot)
        self._grammars |= {slot: grammar} if grammar else {}
        self._salts |= {slot: salt} if salt else {}

    async def step(self):
        empty = np.zeros(0, np.int32)
        batch = Batch(*[empty] * 7, np.array(self._changed, np.int32), grammars=self._grammars, cache_salts=self._salts)
        self._changed, self._grammars, self._salts = [], {}, {}
        return await asyncio.wait_for(self.backend.step(batch, self.slots), 20)

    async def finish(self, *slots):
        """For each slot, its last result, holding all its tokens and logprobs."""

        async def collect():
            whole = {}
            while not all(slot in whole and (whole[slot].finish_reason or whole[slot].error) for slot in slots):
                for result in await self.step():
                    if earlier := whole.get(result.slot):
                        result.tokens = earlier.tokens + result.tokens
                        result.logprobs = earlier.logprobs + result.logprobs
                    whole[result.slot] = result
            return [whole[slot] for slot in slots]

        results = await asyncio.wait_for(collect(), 60)
        for slot in slots:
            self.backend.release(slot)
        return results

    async def reply(self, *args, **values):
        self.seat(0, *args, **values)
        return (await self.finish(0))[0]


@asynccontextmanager
async def loaded(model, options=(), **config):
    backend = trtllm(**dict(options))
    try:
        yield Driver(backend, await backend.load(LoadConfig(model=model, **config)))
    finally:
        await backend.close()
