"""Backends with something planted in rank 1. A follower imports its class from here, so this imports little."""

import os
from pathlib import Path

import pytest

from slotserve.backends import BackendError
from slotserve.backends.ascend import AscendBackend
from slotserve.backends.torch import TorchBackend

TIGHT_BLOCKS = 10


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

    def check_device(self):
        if self._rank.rank and Path(os.environ["DEATH_NOTICE"]).exists():
            raise BackendError("its device is gone")


class MixedRanks(TorchBackend):
    def create_ops(self, config, architecture):
        return self._device.create_ops("float16" if self._rank.rank else "float32")


class StandInAscend(AscendBackend):
    def open_device(self, config, rank):
        from tests.backends.ascend.standin import install

        if rank.rank:  # the test has installed rank 0's
            install(pytest.MonkeyPatch(), "A2")
        super().open_device(config, rank)
        assert [device.index for device in self._npu.api.npu.current.values()] == [rank.rank]
