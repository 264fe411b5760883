"""Measures memory on a device whose torch module keeps statistics, as `torch.cuda` and `torch.npu` do."""

from collections.abc import Callable
from typing import Any

import torch

from ..model import Transformer
from ..runtime.profiling import ProfiledRunner
from .ops import TorchOps


class AcceleratorRunner(ProfiledRunner):
    def __init__(self, model: Transformer, max_tokens: int, max_logit_rows: int) -> None:
        assert isinstance(model.ops, TorchOps)
        self.ops = model.ops
        self.device = model.ops.device
        super().__init__(model, max_tokens, max_logit_rows, model.ops.arrays)

    @property
    def device_module(self) -> Any:
        return torch.get_device_module(self.device)

    def peak_memory(self, work: Callable[[], None]) -> int:
        module = self.device_module
        module.synchronize(self.device)
        module.reset_peak_memory_stats(self.device)
        at_rest = module.max_memory_allocated(self.device)
        work()
        module.synchronize(self.device)
        return int(module.max_memory_allocated(self.device) - at_rest)

    def device_memory(self) -> int:
        self.device_module.empty_cache()
        free, _ = self.device_module.mem_get_info(self.device)
        return int(free)
