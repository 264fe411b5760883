"""Where a process stands among several that run one model."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class RankInfo:
    """A process's place among all the ranks, and among those on its host."""

    rank: int = 0
    ranks: int = 1
    local_rank: int = 0
    local_ranks: int = 1


def torchrun_rank() -> RankInfo | None:
    """None unless torchrun has started this process as one of several."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    info = RankInfo(*(int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")))
    return info if info.ranks > 1 else None
