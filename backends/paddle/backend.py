from functools import cache
from typing import Annotated

import msgspec

from ...sampling import Arrays
from ..errors import StartupError
from ..interface import BackendOptions, LoadConfig, Probe
from ..machine import host
from ..machine.threads import Worker
from ..model import Architecture, Ops, Transformer
from ..runtime.backend import StepBackend
from ..runtime.precision import choose_precision
from ..runtime.runner import Runner
from . import install


class PaddleOptions(BackendOptions, frozen=True, kw_only=True):
    device: Annotated[str, msgspec.Meta(pattern=r"^(auto|cpu|gpu(:[0-9]+)?)$")] = "auto"
    # The KV cache's part of the memory that the weights and the largest step leave. None is the device's default.
    cache_share: Annotated[float, msgspec.Meta(gt=0, le=1)] | None = None
    flash_attention: bool | None = None  # None takes it where the device and dtype have it


@cache
class _LastingWorker(Worker):
    """Paddle leaves eager mode when the thread that imported it ends, so one thread serves the whole process."""

    def stop(self) -> None:
        pass


class PaddleBackend(StepBackend):
    Options = PaddleOptions
    options: PaddleOptions

    def create_worker(self) -> Worker:
        return _LastingWorker()

    @classmethod
    def probe(cls) -> Probe:
        return install.probe()

    def check_settings(self, config: LoadConfig) -> None:
        if self.options.cache_share is not None and config.kv_cache_tokens is not None:
            raise StartupError("--kv-cache-tokens and the cache_share option both size the KV cache; set only one")
        super().check_settings(config)

    def driver_failure(self, error: Exception) -> str | None:
        return install.cause_of(error) if isinstance(error, OSError) else None  # from CUDA, or one of its libraries

    def find_fault(self, error: Exception) -> str | None:
        return self._device.fault()  # any call may be the one to report an earlier kernel's fault

    def create_ops(self, config: LoadConfig, architecture: Architecture) -> Ops:
        install.import_paddle()
        from .arrays import checked_arrays
        from .device import open_device
        from .ops import PaddleOps

        self._device = open_device(self.options.device, config.threads or host.usable_cores())
        self.device_name = f"device {self._device.name}"
        precision = choose_precision(config.dtype, architecture, f"Paddle on {self._device.name}", self._device.dtypes)
        flash = self.options.flash_attention is not False and self._device.has_flash_attention(precision)
        if self.options.flash_attention and not flash:
            raise StartupError(
                "flash_attention needs float16 or bfloat16 on a GPU of compute capability 8.0 or later, "
                f"and this is {precision} on {self._device.name}; unset the option"
            )
        ops = PaddleOps(self._device, precision, flash=flash, cache_share=self.options.cache_share)
        if architecture.gives_logits:
            ops.arrays = checked_arrays(architecture.vocab_size)
        return ops

    def create_arrays(self, ops: Ops) -> Arrays:
        from .ops import PaddleOps

        assert isinstance(ops, PaddleOps)
        return ops.arrays

    def create_runner(self, model: Transformer, max_tokens: int, max_logit_rows: int) -> Runner:
        from .device import Gpu
        from .runner import GpuRunner

        if isinstance(self._device, Gpu):
            return GpuRunner(model, max_tokens, max_logit_rows, self.create_arrays(model.ops), self._device)
        return super().create_runner(model, max_tokens, max_logit_rows)
