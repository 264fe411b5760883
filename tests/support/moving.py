"""The ledger backends, with KV that can be read and written."""

import asyncio
from dataclasses import replace

import numpy as np

from tests.server.engine.test_states import StateLedger
from tests.support.ledger import LedgerBackend


class Moves:
    """A row is a fingerprint's two halves, which float32 holds exactly. Calls take effect in their turn among steps."""

    def __init__(self, **sizes):
        super().__init__(**sizes)
        features = (2,) * len(self.limits.cache_groups)
        self.limits = replace(self.limits, cache_identity="ledger", cache_features=features, state_features=2)
        self.fails = lambda: False
        self._after = {}  # by a batch's id, the calls that wait for it

    @property
    def computed(self):
        return sum(len(batch.tokens) for batch in self.batches)

    def read_blocks(self, group, blocks):
        return self._queue(lambda: _rows(self.cache.get(entry) for entry in self._entries(group, blocks)))

    def write_blocks(self, group, blocks, rows):
        return self._queue(lambda: self.cache.update(zip(self._entries(group, blocks), _values(rows), strict=True)))

    def read_states(self, states):
        return self._queue(lambda: _rows(self.states[state] for state in states.tolist()))

    def write_states(self, states, rows):
        return self._queue(lambda: self.states.update(zip(states.tolist(), _values(rows), strict=True)))

    def _entries(self, group, blocks):
        size = self.limits.block_size
        return [(group, block * size + offset) for block in blocks.tolist() for offset in range(size)]

    def _queue(self, work):
        future = asyncio.get_running_loop().create_future()

        def run():
            result = RuntimeError("the copy failed") if self.fails() else work()
            if not future.cancelled():
                (future.set_exception if isinstance(result, Exception) else future.set_result)(result)

        if self.in_flight:
            self._after.setdefault(id(self.in_flight[-1]), []).append(run)
        else:
            run()
        return future

    def _compute(self, batch, slots, rows):
        results = super()._compute(batch, slots, rows)
        for run in self._after.pop(id(batch), ()):
            run()
        return results


class MovingLedger(Moves, LedgerBackend):
    pass


class MovingStateLedger(Moves, StateLedger):
    pass


def moving_ledger(*, states=0, **sizes):
    return MovingStateLedger(states=states, **sizes) if states else MovingLedger(**sizes)


def _rows(values):
    return np.array([divmod(value or 0, 2**16) for value in values], np.float32)


def _values(rows):
    return [int(high) * 2**16 + int(low) for high, low in rows.tolist()]
