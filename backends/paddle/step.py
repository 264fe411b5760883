from ..batch import Batch
from ..memo import StepMemo


class PaddleStep(StepMemo):
    def __init__(self, batch: Batch) -> None:
        super().__init__()
        self.batch = batch
