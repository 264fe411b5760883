"""What differs from one kind of device to the next. CUDA's part is in `cuda.device`."""

import logging

import torch

from .. import host
from ..checkpoint import Architecture
from ..errors import StartupError
from ..model import Decoder
from ..stepping import Runner
from .ops import TorchOps
from .options import TorchOptions

logger = logging.getLogger(__name__)


class Device:
    """By default, the portable ops in 16 bits."""

    cache_share = 0.5  # the memory is the whole machine's

    def __init__(self, place: torch.device, options: TorchOptions) -> None:
        self.place, self.options = place, options

    def select(self) -> None:
        """Make this the calling thread's device."""

    def has_bfloat16(self) -> bool:
        return True

    def precision(self, asked: str, architecture: Architecture) -> str:
        if asked == "bfloat16" and not self.has_bfloat16():
            raise StartupError(f"device {self.place} has no bfloat16; use --dtype auto")
        if asked == "float16" and _overflows_float16(architecture):
            logger.warning("Gemma's activations can overflow float16, which fails the request; prefer --dtype auto")
        return self.default_precision(architecture) if asked == "auto" else asked

    def default_precision(self, architecture: Architecture) -> str:
        if _overflows_float16(architecture):
            return "bfloat16" if self.has_bfloat16() else "float32"
        return "bfloat16" if architecture.dtype != "float16" and self.has_bfloat16() else "float16"

    def create_ops(self, precision: str, architecture: Architecture) -> TorchOps:
        return TorchOps(self.place, precision)

    def create_runner(self, decoder: Decoder, max_tokens: int, max_logit_rows: int) -> Runner:
        return Runner(decoder, max_tokens, max_logit_rows)

    def require_alive(self) -> None:
        """After a step has failed, raise `BackendError` if no later one can succeed."""


class Cpu(Device):
    def default_precision(self, architecture: Architecture) -> str:
        return "float32"


class Mps(Device):
    def has_bfloat16(self) -> bool:
        return bool(torch.backends.mps.is_macos_or_newer(14, 0))

    def create_runner(self, decoder: Decoder, max_tokens: int, max_logit_rows: int) -> Runner:
        return _MpsRunner(decoder, max_tokens, max_logit_rows)


class _MpsRunner(Runner):
    def free_memory(self) -> int:
        """MPS records no peak, so a step's room comes out of the share that the cache leaves."""
        allowed = torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
        return max(min(allowed, host.free_memory()), 0)


def _overflows_float16(architecture: Architecture) -> bool:
    """Gemma, the one family that scales up its embeddings, has activations beyond 65,504."""
    return architecture.embedding_scale > 1
