"""Backends with something planted in rank 1. A follower imports its class from here, so this imports little."""

import itertools
import os
import time
from pathlib import Path

import pytest

from slotserve.backends.ascend import AscendBackend
from slotserve.backends.torch import TorchBackend

TIGHT_BLOCKS = 10
INTERLOCKED_STEPS = range(1, 20)


class TightRank(TorchBackend):
    """Rank 1 has little memory, and runs out of it on a batch that holds token 13."""

    def create_runner(self, decoder, max_tokens, max_logit_rows):
        runner = super().create_runner(decoder, max_tokens, max_logit_rows)
        forward = runner.forward

        def unlucky(batch):
            if 13 in batch.tokens:
                raise RuntimeError("out of memory")
            return forward(batch)

        if decoder.layout.rank == 1:
            # Two ranks share the host's memory, and the cache takes half of what each has.
            runner.free_memory = lambda: 2 * 2 * TIGHT_BLOCKS * sum(decoder.block_bytes)
            runner.forward = unlucky
        return runner


class DyingRank(TorchBackend):
    """Rank 1's device dies once the file that DEATH_NOTICE names exists."""

    check_seconds = 0.05

    def find_fault(self, error):
        return "its device is gone" if self._rank.rank and Path(os.environ["DEATH_NOTICE"]).exists() else None


class Interlocked(TorchBackend):
    """The last stage takes up a decoding step only once the first has begun another. They signal through files."""

    def load_stage(self, config, architecture, length):
        stage = super().load_stage(config, architecture, length)
        run_layers, numbers, folder = stage.run_layers, itertools.count(), Path(os.environ["SIGNALS"])

        def interlocked(hidden, context):
            number = next(numbers)
            if stage.layout.pp_rank == 0:
                (folder / f"begun-{number}").touch()
            elif number in INTERLOCKED_STEPS:
                deadline = time.monotonic() + 30
                while not (folder / f"begun-{number + 1}").exists():
                    assert time.monotonic() < deadline, "the first stage waits for the last"
                    time.sleep(0.001)
                (folder / f"overlapped-{number}").touch()
            return run_layers(hidden, context)

        stage.run_layers = interlocked
        return stage


class MixedRanks(TorchBackend):
    def create_ops(self, config, architecture):
        return self._device.create_ops("float16" if self._rank.rank else "float32")


class MixedParts(TorchBackend):
    def load_stage(self, config, architecture, length):
        stage = super().load_stage(config, architecture, length)
        stage.attentions[-1][1].partial.takes_new_keys_whole = self._rank.rank == 1
        return stage


class StandInAscend(AscendBackend):
    def open_device(self, config, rank):
        from tests.backends.ascend.standin import install

        if rank.rank:  # the test has installed rank 0's
            install(pytest.MonkeyPatch(), "A2")
        super().open_device(config, rank)
        assert [device.index for device in self._npu.api.npu.current.values()] == [rank.rank]
