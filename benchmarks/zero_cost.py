"""`slotserve serve` over a backend that computes nothing, so that all the time goes to the server."""

import logging
import os
import sys
from collections.abc import Sequence

import numpy as np
import tokenizers
import uvloop

from slotserve.backends import Backend, Batch, CacheGroup, Limits, LoadConfig, Probe, SlotResult
from slotserve.sampling import HostSlots
from slotserve.server import Server, ServeSettings
from slotserve.server.flags import read_settings
from slotserve.server.serve import serve_until_signalled

PASSAGE = (
    "The ferry leaves at a quarter past six, when the harbour is still grey. Most of the passengers work at the "
    "cannery, and they sleep until the engines slow. A café on the far side sells bread, coffee and 12 kinds of jam.\n"
)
BLOCK_SIZE = 16


class ZeroCost(Backend):
    """Gives each sequence the next token of `PASSAGE`. Its cache is paged, so the scheduler does all its usual work."""

    @classmethod
    def probe(cls) -> Probe:
        return Probe(True, "needs nothing")

    async def load(self, config: LoadConfig) -> Limits:
        tokenizer = tokenizers.Tokenizer.from_file(str(config.model / "tokenizer.json"))
        self._script = np.array(tokenizer.encode(PASSAGE, add_special_tokens=False).ids)
        sequences, length = config.max_num_seqs or 256, config.max_model_len or 4096
        return Limits(
            vocab_size=tokenizer.get_vocab_size(),
            max_model_len=length,
            max_num_seqs=sequences,
            max_num_batched_tokens=config.max_num_batched_tokens or 2048,
            block_size=BLOCK_SIZE,
            cache_groups=(CacheGroup(-(-(config.kv_cache_tokens or sequences * length) // BLOCK_SIZE)),),
            capabilities=frozenset(),
        )

    async def step(self, batch: Batch, slots: HostSlots) -> Sequence[SlotResult]:
        return self.results(batch, slots)

    def results(self, batch: Batch, slots: HostSlots) -> Sequence[SlotResult]:
        drawn = batch.token_slots[batch.draw_at]
        tokens = self._script[(batch.positions[batch.draw_at] + 1 - slots.prompt_length[drawn]) % len(self._script)]
        return [SlotResult(slot, [token]) for slot, token in zip(drawn.tolist(), tokens.tolist(), strict=True)]


def serve(backend: Backend) -> None:
    settings = read_settings(ServeSettings, sys.argv[1:], os.environ)
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("slotserve").setLevel(logging.INFO)
    uvloop.run(serve_until_signalled(Server(settings, backend=backend)))


if __name__ == "__main__":
    serve(ZeroCost())
