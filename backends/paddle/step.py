from functools import cached_property

import numpy as np
from paddle import Tensor

from ..batch import Batch
from ..runtime.graphs import only_decodes
from ..runtime.memo import StepMemo
from ..runtime.recurrence import States
from .arrays import upload


class PaddleStep(StepMemo):
    def __init__(self, batch: Batch) -> None:
        super().__init__()
        self.batch = batch

    @cached_property
    def tokens(self) -> Tensor:
        return upload(self.batch.tokens.astype(np.int64))

    @cached_property
    def positions(self) -> Tensor:
        return upload(self.batch.positions.astype(np.int64))

    @cached_property
    def decoding_states(self) -> States | None:
        """None unless each sequence has one token."""
        sources, targets = self.batch.state_sources.astype(np.int64), self.batch.state_targets.astype(np.int64)
        return (upload(sources), upload(targets)) if only_decodes(self.batch) else None
