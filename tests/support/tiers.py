"""A ledger whose blocks and states can be read and written, and a subscriber's picture of a cache."""

import asyncio
from dataclasses import replace

import msgspec
import numpy as np

from tests.server.engine.test_states import StateLedger
from tests.support.ledger import LedgerBackend


class _Moves:
    """A row is its entry's fingerprint. Calls take effect in order with the steps, as `Backend` promises."""

    def __init__(self, **sizes):
        super().__init__(**sizes)
        features = (1,) * len(self.limits.cache_groups)
        self.limits = replace(self.limits, cache_identity="ledger", cache_features=features, state_features=1)
        self.fails = lambda: False
        self._turn = None

    def _in_order(self, work):
        async def run(before):
            if before:
                await asyncio.wait([before])
            return await work()

        self._turn = asyncio.ensure_future(run(self._turn))
        return asyncio.shield(self._turn)

    def _move(self, work):
        async def run():
            if self.fails():
                raise RuntimeError("the copy failed")
            return work()

        return self._in_order(run)

    async def step(self, batch, slots):
        self._check_launch(batch)
        self.batches.append(batch)
        rows = slots.token_ids.copy()

        async def run():
            for _ in range(4):  # time to launch another
                await asyncio.sleep(0)
            return self._compute(batch, slots, rows)

        return await self._in_order(run)

    def _entries(self, group, blocks):
        size = self.limits.block_size
        return [(group, block * size + offset) for block in blocks.tolist() for offset in range(size)]

    def read_blocks(self, group, blocks):
        return self._move(lambda: _rows([self.cache[entry] for entry in self._entries(group, blocks)]))

    def write_blocks(self, group, blocks, rows):
        return self._move(lambda: self.cache.update(zip(self._entries(group, blocks), _values(rows), strict=True)))

    def read_states(self, states):
        return self._move(lambda: _rows([self.states[state] for state in states.tolist()]))

    def write_states(self, states, rows):
        return self._move(lambda: self.states.update(zip(states.tolist(), _values(rows), strict=True)))


class TierLedger(_Moves, LedgerBackend):
    pass


class TierStateLedger(_Moves, StateLedger):
    pass


def _rows(values):
    return np.array(values, np.uint32).view(np.float32)[:, None]


def _values(rows):
    return rows.view(np.uint32)[:, 0].tolist()


def random_ledger(rng):
    """Small enough to be under pressure: plain, with windows, or with recurrent states."""
    sizes = {
        "blocks": rng.randint(6, 14),
        "block_size": rng.choice([2, 4]),
        "windows": rng.choice([(None,), (None,), (None, 3), (5,)]),
        "sinks": rng.choice([0, 0, 1]),
        "sequences": rng.choice([1, 3]),
        "budget": rng.choice([2, 5, 64]),
        "steps_in_flight": rng.choice([1, 1, 2]),
    }
    if rng.random() < 0.3:
        return TierStateLedger(states=2 * sizes["sequences"] + rng.choice([0, 4]), **sizes)
    return TierLedger(**sizes)


class Picture:
    """Follows events as a router does, and is strict where a router would quietly lose blocks."""

    def __init__(self):
        self.held = set()  # each a medium, an adapter's name, and the tokens up to a block's end
        self.clears = 0
        self._paths = {}

    def apply(self, payload):
        _, events, rank = msgspec.msgpack.decode(payload)
        assert rank == 0
        for event in events:
            if event["type"] == "AllBlocksCleared":
                self.held, self._paths = set(), {}
                self.clears += 1
            elif event["type"] == "BlockRemoved":
                for block in event["block_hashes"]:
                    self.held.remove((event["medium"], *self._paths[block]))
            else:
                self._store(event)

    def _store(self, event):
        size, name, parent = event["block_size"], event["lora_name"], event["parent_block_hash"]
        assert len(event["token_ids"]) == size * len(event["block_hashes"]) > 0
        parent_name, tokens = (name, ()) if parent is None else self._paths[parent]
        assert parent_name == name
        for index, block in enumerate(event["block_hashes"]):
            tokens = (*tokens, *event["token_ids"][index * size : (index + 1) * size])
            assert self._paths.setdefault(block, (name, tokens)) == (name, tokens)
            assert (event["medium"], name, tokens) not in self.held, "llm-d would count it twice"
            self.held.add((event["medium"], name, tokens))

    def reach(self, prompt, medium="GPU", name=None):
        """The most leading tokens of a prompt that some held block ends at."""
        ends = (tokens for *key, tokens in self.held if key == [medium, name])
        return max((len(tokens) for tokens in ends if tokens == tuple(prompt[: len(tokens)])), default=0)
