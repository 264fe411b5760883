import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ...sampling import Arrays, HostSlots
from ..batch import Batch, SlotResult
from ..errors import BackendError, StartupError
from ..interface import Limits, LoadConfig, Probe
from ..machine.ranks import RankInfo
from ..model import Decoder, Ops
from ..model.architecture import Architecture
from ..runtime.runner import Runner
from .options import TorchOptions
from .parallel import ParallelBackend
from .probe import probe

logger = logging.getLogger(__name__)

_thread = threading.local()


class TorchBackend(ParallelBackend):
    Options = TorchOptions
    options: TorchOptions

    @classmethod
    def probe(cls) -> Probe:
        return probe()

    def check_settings(self, config: LoadConfig) -> None:
        if self.options.cache_share is not None and config.kv_cache_tokens is not None:
            raise StartupError("option cache_share and --kv-cache-tokens both size the KV cache; set only one")
        super().check_settings(config)

    async def check_config(self, config: LoadConfig) -> None:
        with self._explaining_lack_of_memory():
            await super().check_config(config)

    async def load(self, config: LoadConfig) -> Limits:
        with self._explaining_lack_of_memory():
            return await super().load(config)

    async def step(self, batch: Batch, slots: HostSlots) -> Sequence[SlotResult]:
        try:
            return await super().step(batch, slots)
        except BackendError:
            raise
        except Exception:
            await self._worker.run(self._device.require_alive)
            raise

    def create_device_ops(self, config: LoadConfig, architecture: Architecture) -> Ops:
        device = self._device
        ops = device.create_ops(device.precision(config.dtype, architecture), architecture)
        ops.cache_share = self.options.cache_share or device.cache_share
        logger.info("running on %s in %s", device.place, ops.precision)
        return ops

    def create_arrays(self, ops: Ops) -> Arrays:
        from .arrays import TorchArrays

        return TorchArrays(self._device.place)

    def create_device_runner(self, decoder: Decoder, max_tokens: int, max_logit_rows: int) -> Runner:
        return self._device.create_runner(decoder, max_tokens, max_logit_rows)

    def open_device(self, config: LoadConfig, seat: RankInfo) -> None:
        try:
            import torch
        except (ImportError, OSError) as error:
            raise StartupError(f"torch cannot be imported ({error}); pip install 'slotserve[torch]'") from None
        from .choice import choose_device

        # The mode lasts as long as this object, which must also be destroyed on this thread.
        _thread.mode = torch.inference_mode()
        _thread.mode.__enter__()
        if config.threads is not None:
            torch.set_num_threads(config.threads)
        self._device = choose_device(self.options, seat)
        self._device.select()

    def require_device(self, seat: RankInfo) -> None:
        from .choice import choose_device

        choose_device(self.options, seat)

    @contextmanager
    def _explaining_lack_of_memory(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not _is_out_of_memory(error):
                raise
            raise StartupError(
                f"device {self._device.place} ran out of memory while loading; use a smaller model or --dtype, or "
                "lower --max-num-batched-tokens, --max-num-seqs, --max-model-len or --kv-cache-tokens"
            ) from None


def _is_out_of_memory(error: Exception) -> bool:
    """Only torch's CUDA allocator has a type for it. The driver, cuBLAS, MPS and the CPU each say it in words."""
    signs = ("out of memory", "ALLOC_FAILED", "can't allocate memory")
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)
