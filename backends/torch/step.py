from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..batch import Batch
from ..runtime.graphs import only_decodes
from ..runtime.memo import StepMemo
from ..runtime.recurrence import States
from .arrays import upload


class TorchStep(StepMemo):
    """A batch, and whatever the layers derive from it. Each derived thing is made once, by the first to ask."""

    def __init__(self, batch: Batch, device: torch.device) -> None:
        super().__init__()
        self.batch = batch
        self.device = device

    @cached_property
    def tokens(self) -> Tensor:
        on_device: Tensor | None = self.batch.device_tokens
        return self.upload(self.batch.tokens.astype(np.int64)) if on_device is None else on_device

    @cached_property
    def positions(self) -> Tensor:
        return self.upload(self.batch.positions.astype(np.int64))

    @cached_property
    def adapters(self) -> Tensor:
        return self.upload(self.batch.token_adapters.astype(np.int64))

    @cached_property
    def decoding_states(self) -> States | None:
        """None unless each sequence has one token."""
        sources, targets = self.batch.state_sources.astype(np.int64), self.batch.state_targets.astype(np.int64)
        return (self.upload(sources), self.upload(targets)) if only_decodes(self.batch) else None

    @property
    def sees_ahead(self) -> bool:
        """Whether an image's tokens see each other in it."""
        return len(self.batch.last_seen) > 0

    def upload(self, array: NDArray[Any]) -> Tensor:
        return upload(array, self.device)
