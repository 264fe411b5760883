"""Measures memory on a GPU."""

from collections.abc import Callable

from ...sampling import Arrays
from ..model import Transformer
from ..runtime.profiling import ProfiledRunner
from .device import Gpu


class GpuRunner(ProfiledRunner):
    def __init__(self, model: Transformer, max_tokens: int, max_logit_rows: int, arrays: Arrays, gpu: Gpu) -> None:
        super().__init__(model, max_tokens, max_logit_rows, arrays)
        self.gpu = gpu

    def peak_memory(self, work: Callable[[], None]) -> int:
        return self.gpu.peak_memory(work)

    def device_memory(self) -> int:
        return self.gpu.free_memory()
