import logging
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

logger = logging.getLogger(__name__)


class PaddleOptions(BackendOptions, frozen=True, kw_only=True):
    device: Annotated[str, msgspec.Meta(pattern=r"^(auto|cpu|gpu(:[0-9]+)?)$")] = "auto"
    # The KV cache's part of the memory that the weights and the largest step leave. None is the device's default.
    cache_share: Annotated[float, msgspec.Meta(gt=0, le=1)] | None = None
    # None takes each of these where the device, the dtype and the model allow it. True is honoured or refused.
    flash_attention: bool | None = None  # and paged decoding
    fused_layers: bool | None = None
    cuda_graphs: bool | None = None


@cache
class _LastingWorker(Worker):
    """Paddle leaves eager mode when the thread that imported it ends, so one thread serves the whole process."""

    def stop(self) -> None:
        pass


class PaddleBackend(StepBackend):
    Options = PaddleOptions
    options: PaddleOptions

    honours = StepBackend.honours | {"quantization"}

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

    def find_fault(self, error: Exception | None) -> str | None:
        return self._device.fault()  # any call may be the one to report an earlier kernel's fault

    def create_ops(self, config: LoadConfig, architecture: Architecture) -> Ops:
        install.import_paddle()
        from .arrays import checked_arrays
        from .device import Gpu, open_device
        from .gpu.ops import FusedOps, GpuOps
        from .ops import PaddleOps

        self._device = open_device(self.options.device, config.threads or host.usable_cores())
        self.device_name = f"device {self._device.name}"
        precision = choose_precision(config.dtype, architecture, f"Paddle on {self._device.name}", self._device.dtypes)
        on_gpu, has_flash = isinstance(self._device, Gpu), self._device.has_flash_attention(precision)
        here = f"and this is {precision} on {self._device.name}"
        no_flash = f"needs float16 or bfloat16 on a GPU of compute capability 8.0 or later, {here}"
        flash = self._chooses("flash_attention", None if has_flash else no_flash)
        fused = self._chooses("fused_layers", None if on_gpu else f"needs a GPU, {here}")
        self._chooses("cuda_graphs", None if flash else "needs flash_attention" if has_flash else no_flash)
        if isinstance(self._device, Gpu):
            ops: PaddleOps = (FusedOps if fused else GpuOps)(self._device, precision, flash=flash)
        else:
            ops = PaddleOps(self._device, precision)
        ops.cache_share = self.options.cache_share or ops.cache_share
        ops.quantization = config.quantization
        if architecture.gives_logits:
            ops.arrays = checked_arrays(architecture.vocab_size)
        return ops

    def create_arrays(self, ops: Ops) -> Arrays:
        from .ops import PaddleOps

        assert isinstance(ops, PaddleOps)
        return ops.arrays

    def create_runner(self, model: Transformer, max_tokens: int, max_logit_rows: int) -> Runner:
        from .device import Gpu
        from .gpu.graphs import GraphRunner, graph_obstacle
        from .runner import GpuRunner

        if not isinstance(self._device, Gpu):
            return super().create_runner(model, max_tokens, max_logit_rows)
        obstacle = graph_obstacle(model)
        if obstacle:
            logger.info("steps run without CUDA graphs, because %s", obstacle)
        graphs = self._chooses("cuda_graphs", obstacle and f"cannot be honoured, because {obstacle}")
        kind = GraphRunner if graphs else GpuRunner
        return kind(model, max_tokens, max_logit_rows, self.create_arrays(model.ops), self._device)

    def _chooses(self, option: str, obstacle: str | None) -> bool:
        """Whether a switch is to be on. One that was set on is refused if there is an obstacle."""
        asked = getattr(self.options, option)
        if asked and obstacle:
            raise StartupError(f"{option} {obstacle}; unset the option")
        return asked is not False and not obstacle
