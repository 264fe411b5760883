import logging
import threading

from ...sampling import Arrays
from ..errors import StartupError
from ..interface import LoadConfig, Probe
from ..machine.ranks import RankInfo
from ..model import Architecture, Ops, Transformer
from ..runtime.runner import Runner
from .options import BLOCK_SIZE, TorchOptions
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

    @property
    def block_size(self) -> int:
        return BLOCK_SIZE

    def check_settings(self, config: LoadConfig) -> None:
        if self.options.cache_share is not None and config.kv_cache_tokens is not None:
            raise StartupError("option cache_share and --kv-cache-tokens both size the KV cache; set only one")
        if self.options.packed_weights is False and config.quantization:
            raise StartupError("--quantization saves nothing with option packed_weights off; leave out one of them")
        super().check_settings(config)

    def free_memory(self, config: LoadConfig, architecture: Architecture) -> int:
        sharing = self._rank.local_ranks if self._device.place.type == "cpu" else 1
        return self._device.free_memory() // sharing

    def runs_ahead(self) -> bool:
        return self._device.runs_ahead

    def find_fault(self, error: Exception | None) -> str | None:
        return self._device.fault()

    def create_ops(self, config: LoadConfig, architecture: Architecture) -> Ops:
        device = self._device
        ops = device.create_ops(device.precision(config.dtype, architecture))
        ops.cache_share = self.options.cache_share or device.cache_share
        ops.packed_weights = True if config.quantization else self.options.packed_weights
        ops.fp8_cache = self.options.kv_dtype == "fp8"
        ops.quantization = config.quantization
        if architecture.gives_logits:
            ops.arrays = device.create_arrays(architecture.vocab_size)
        logger.info("running on %s in %s", device.place, ops.precision)
        return ops

    def create_arrays(self, ops: Ops) -> Arrays:
        from .ops import TorchOps

        assert isinstance(ops, TorchOps)
        return ops.arrays

    def create_runner(self, model: Transformer, max_tokens: int, max_logit_rows: int) -> Runner:
        return self._device.create_runner(model, max_tokens, max_logit_rows)

    def open_device(self, config: LoadConfig, rank: RankInfo) -> None:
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
        self._device = choose_device(self.options, rank)
        self.device_name = f"device {self._device.place}"
        self._device.select()

    def require_device(self, rank: RankInfo) -> None:
        from .choice import choose_device

        choose_device(self.options, rank)
