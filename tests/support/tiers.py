"""Ledgers under pressure, and a subscriber's picture of a cache."""

import msgspec

from tests.support.moving import moving_ledger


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
        return moving_ledger(states=2 * sizes["sequences"] + rng.choice([0, 4]), **sizes)
    return moving_ledger(**sizes)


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
