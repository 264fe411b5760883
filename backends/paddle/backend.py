from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Annotated

import msgspec

from ...sampling import Arrays, HostSlots
from ..batch import Batch, SlotResult
from ..errors import BackendError, StartupError
from ..interface import BackendOptions, Limits, LoadConfig, Probe
from ..machine import host
from ..machine.threads import Worker
from ..model import Decoder, Ops
from ..model.architecture import Architecture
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

    def __init__(self, options: BackendOptions | None = None) -> None:
        super().__init__(options)
        self._worker.stop()
        self._worker = _LastingWorker()

    @classmethod
    def probe(cls) -> Probe:
        return install.probe()

    def check_settings(self, config: LoadConfig) -> None:
        if self.options.cache_share is not None and config.kv_cache_tokens is not None:
            raise StartupError("--kv-cache-tokens and the cache_share option both size the KV cache; set only one")
        super().check_settings(config)

    async def check_config(self, config: LoadConfig) -> None:
        with _as_startup_error():
            await super().check_config(config)

    async def load(self, config: LoadConfig) -> Limits:
        with _as_startup_error():
            return await super().load(config)

    async def step(self, batch: Batch, slots: HostSlots) -> Sequence[SlotResult]:
        try:
            return await super().step(batch, slots)
        except Exception:
            # Any call may be the one to report an earlier kernel's fault, so ask the device and not the exception.
            if fault := await self._worker.run(self._device.fault):
                raise BackendError(f"{self._device.name} has failed: {fault}") from None
            raise

    def create_ops(self, config: LoadConfig, architecture: Architecture) -> Ops:
        install.import_paddle()
        from .device import open_device
        from .ops import PaddleOps

        self._device = open_device(self.options.device, config.threads or host.usable_cores())
        self._max_sequences = config.max_num_seqs or self.default_max_num_seqs
        precision = choose_precision(config.dtype, architecture, f"Paddle on {self._device.name}", self._device.dtypes)
        flash = self.options.flash_attention is not False and self._device.has_flash_attention(precision)
        if self.options.flash_attention and not flash:
            raise StartupError(
                "flash_attention needs float16 or bfloat16 on a GPU of compute capability 8.0 or later, "
                f"and this is {precision} on {self._device.name}; unset the option"
            )
        return PaddleOps(self._device, precision, flash=flash, cache_share=self.options.cache_share)

    def create_arrays(self, ops: Ops) -> Arrays:
        from .arrays import PaddleArrays

        return PaddleArrays()

    def create_runner(self, decoder: Decoder, max_tokens: int, max_logit_rows: int) -> Runner:
        from .device import Gpu
        from .profile import ProfilingRunner

        if isinstance(self._device, Gpu):
            return ProfilingRunner(decoder, max_tokens, max_logit_rows, self._device, self._max_sequences)
        return super().create_runner(decoder, max_tokens, max_logit_rows)


@contextmanager
def _as_startup_error() -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise StartupError(
            "out of memory at load; lower --max-model-len, --max-num-batched-tokens or --max-num-seqs, "
            f"or use a smaller model: {install.one_line(error)}"
        ) from None
    except OSError as error:  # how Paddle reports a failure in CUDA or one of its libraries
        raise StartupError(f"Paddle failed at load: {install.one_line(error)}") from None
