from functools import cached_property

import numpy as np
from paddle import Tensor

from ..batch import Batch
from ..runtime.memo import StepMemo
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
