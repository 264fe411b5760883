import logging
from importlib.util import find_spec

from ...sampling import Arrays
from ..errors import one_line
from ..interface import LoadConfig, Probe
from ..machine.ranks import RankInfo
from ..model import Architecture, Ops, Transformer
from ..runtime.precision import choose_precision
from ..runtime.runner import Runner
from ..torch.parallel import ParallelBackend
from . import vendor
from .options import AscendOptions

logger = logging.getLogger(__name__)

_RANK = 30


class AscendBackend(ParallelBackend):
    Options = AscendOptions
    options: AscendOptions

    _npu: vendor.Npu

    @classmethod
    def probe(cls) -> Probe:
        count, installed = vendor.count_devices(), find_spec("torch_npu") is not None
        if not count:
            remedy = "install the driver, or pass the device into the container"
            return Probe(False, f"no Ascend NPU (/dev/davinciN); {remedy}{'' if installed else f'; {vendor.INSTALL}'}")
        found = f"{count} Ascend NPU{'s' if count > 1 else ''}"
        if not installed:
            return Probe(False, f"{found}, but no torch-npu; {vendor.INSTALL}", rank=_RANK, idle_device=True)
        return Probe(True, found, rank=_RANK)

    @property
    def block_size(self) -> int:
        return self.options.block_size

    def open_device(self, config: LoadConfig, rank: RankInfo) -> None:
        index = self.options.device + rank.local_rank
        self.device_name = f"NPU {index}"
        self._npu = vendor.open_npu(index)

        import torch

        if config.threads is not None:
            torch.set_num_threads(config.threads)

    def require_device(self, rank: RankInfo) -> None:
        vendor.require_npu(self._npu.api, self.options.device + rank.local_rank)

    def create_ops(self, config: LoadConfig, architecture: Architecture) -> Ops:
        npu = self._npu
        precision = choose_precision(config.dtype, architecture, f"an Ascend {npu.chip.value}", npu.chip.dtypes)
        logger.info("NPU %d: Ascend %s, %s", npu.device.index, npu.chip.value, precision)

        from .ops import AscendOps

        return AscendOps(npu, precision, architecture.vocab_size, self.options)

    def create_arrays(self, ops: Ops) -> Arrays:
        from .ops import AscendOps

        assert isinstance(ops, AscendOps)
        return ops.arrays

    def create_runner(self, model: Transformer, max_tokens: int, max_logit_rows: int) -> Runner:
        from .runner import AscendRunner

        return AscendRunner(model, max_tokens, max_logit_rows, self._npu)

    def driver_failure(self, error: Exception) -> str | None:
        return one_line(error) if isinstance(error, RuntimeError) else None  # torch-npu's one kind of error

    def find_fault(self, error: Exception) -> str | None:
        return self._npu.fault(error)
