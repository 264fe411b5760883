"""What differs from one kind of device to the next. CUDA's part is in `cuda.device`."""

import torch

from ...sampling import Arrays
from ..machine import host
from ..model import Architecture, Transformer
from ..runtime.precision import ALL_DTYPES, WITHOUT_BFLOAT16, choose_precision
from ..runtime.runner import Runner
from .arrays import TorchArrays
from .ops import TorchOps
from .options import TorchOptions


class Device:
    """By default, the portable ops in 16 bits."""

    cache_share = 0.5  # the memory is the whole machine's
    runs_ahead = False  # see `StepBackend.runs_ahead`

    def __init__(self, place: torch.device, options: TorchOptions) -> None:
        self.place = place
        self.options = options

    def select(self) -> None:
        """Make this the calling thread's device."""

    def has_bfloat16(self) -> bool:
        return True

    def dtypes(self) -> tuple[str, ...]:
        """What it can compute in, best first."""
        return ALL_DTYPES if self.has_bfloat16() else WITHOUT_BFLOAT16

    def precision(self, asked: str, architecture: Architecture) -> str:
        return choose_precision(asked, architecture, f"device {self.place}", self.dtypes())

    def free_memory(self) -> int:
        return host.free_memory()

    def create_ops(self, precision: str) -> TorchOps:
        return TorchOps(self.place, precision)

    def create_arrays(self, vocab_size: int) -> Arrays:
        """The sampler's. Called after `create_ops`."""
        return TorchArrays(self.place)

    def create_runner(self, model: Transformer, max_tokens: int, max_logit_rows: int) -> Runner:
        return Runner(model, max_tokens, max_logit_rows)

    def fault(self) -> str | None:
        """Why no later step can succeed, if so."""
        return None


class Cpu(Device):
    def dtypes(self) -> tuple[str, ...]:
        return ("float32", "bfloat16", "float16")


class Mps(Device):
    def has_bfloat16(self) -> bool:
        return bool(torch.backends.mps.is_macos_or_newer(14, 0))

    def free_memory(self) -> int:
        return _mps_free_memory()

    def create_runner(self, model: Transformer, max_tokens: int, max_logit_rows: int) -> Runner:
        return _MpsRunner(model, max_tokens, max_logit_rows)


class _MpsRunner(Runner):
    def free_memory(self) -> int:
        """MPS records no peak, so a step's room comes out of the share that the cache leaves."""
        return _mps_free_memory()


def _mps_free_memory() -> int:
    allowed = torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
    return max(min(allowed, host.free_memory()), 0)
