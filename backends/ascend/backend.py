import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated, Literal

from msgspec import Meta

from ...sampling import Arrays, HostSlots
from ..batch import Batch, SlotResult
from ..errors import BackendError, StartupError
from ..interface import BackendOptions, Limits, LoadConfig, Probe
from ..machine.ranks import RankInfo
from ..model import Decoder, Ops
from ..model.architecture import Architecture
from ..runtime.precision import choose_precision
from ..runtime.runner import Runner
from ..torch.parallel import ParallelBackend
from . import vendor

if TYPE_CHECKING:
    from .ops import AscendOps

logger = logging.getLogger(__name__)

_RANK = 30


class AscendOptions(BackendOptions, frozen=True, kw_only=True):
    device: Annotated[int, Meta(ge=0)] = 0  # among the visible NPUs; a host's further ranks take the next ones
    block_size: Literal[128, 256, 384, 512] = 128
    cache_share: Annotated[float, Meta(gt=0, le=1)] | None = None  # of free memory; None leaves it to the chip
    fused: bool = True
    sampler: Literal["auto", "host"] = "auto"


class AscendBackend(ParallelBackend):
    Options = AscendOptions
    options: AscendOptions

    _npu: vendor.Npu
    _ascend_ops: "AscendOps"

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

    def open_device(self, config: LoadConfig, seat: RankInfo) -> None:
        self._npu = vendor.open_npu(self.options.device + seat.local_rank)

        import torch

        if config.threads is not None:
            torch.set_num_threads(config.threads)

    def require_device(self, seat: RankInfo) -> None:
        vendor.require_npu(self._npu.api, self.options.device + seat.local_rank)

    def create_device_ops(self, config: LoadConfig, architecture: Architecture) -> Ops:
        npu = self._npu
        precision = choose_precision(config.dtype, architecture, f"an Ascend {npu.chip.value}", npu.chip.dtypes)
        logger.info("NPU %d: Ascend %s, %s", npu.device.index, npu.chip.value, precision)

        from .ops import AscendOps

        self._ascend_ops = AscendOps(npu, precision, architecture, self.options)
        return self._ascend_ops

    def create_arrays(self, ops: Ops) -> Arrays:
        return self._ascend_ops.arrays

    def create_device_runner(self, decoder: Decoder, max_tokens: int, max_logit_rows: int) -> Runner:
        from .runner import AscendRunner

        return AscendRunner(decoder, max_tokens, max_logit_rows, self._ascend_ops.arrays, self._npu)

    async def check_config(self, config: LoadConfig) -> None:
        with _as_startup_error():
            await super().check_config(config)

    async def load(self, config: LoadConfig) -> Limits:
        with _as_startup_error():
            return await super().load(config)

    async def step(self, batch: Batch, slots: HostSlots) -> Sequence[SlotResult]:
        try:
            return await super().step(batch, slots)
        except RuntimeError as error:
            raised = error
            if fault := await self._worker.run(lambda: self._npu.fault(raised)):
                raise BackendError(f"NPU {self.options.device} has failed: {fault}") from error
            raise

    async def close(self) -> None:
        await super().close()
        vars(self).pop("_ascend_ops", None)


@contextmanager
def _as_startup_error() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # torch-npu's one kind of error, even for a lack of memory
        if "out of memory" in str(error):
            raise StartupError(
                "the NPU is out of memory; lower --max-num-batched-tokens, --max-num-seqs or --kv-cache-tokens, "
                "or use a smaller model"
            ) from error
        raise StartupError(f"the NPU failed while loading: {vendor.one_line(error)}") from error
