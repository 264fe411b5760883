from ..batch import Batch
from ..runtime.memo import StepMemo


class PaddleStep(StepMemo):
    def __init__(self, batch: Batch) -> None:
        super().__init__()
        self.batch = batch
