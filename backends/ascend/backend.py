import logging
import os
from collections.abc import Sequence
from importlib.util import find_spec

from ...sampling import Arrays, HostSlots
from ..batch import Batch, SlotResult
from ..errors import StartupError, one_line
from ..interface import LoadConfig, Probe
from ..machine.ranks import RankInfo
from ..model import Architecture, Ops, Transformer
from ..runtime.precision import choose_precision
from ..runtime.runner import Runner
from ..torch.parallel import ParallelBackend
from . import vendor
from .chips import Chip
from .options import AscendOptions

logger = logging.getLogger(__name__)

_RANK = 30
_MOST_310P_SEQUENCES = 2000  # in one call of its attention


class AscendBackend(ParallelBackend):
    Options = AscendOptions
    options: AscendOptions

    _npu: vendor.Npu
    _eager_because: str | None = None  # a setting that rules graphs out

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
        if self._npu.chip is Chip.P310:
            self._check_310p(config)
        self._eager_because = _rules_out_graphs(config, rank)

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

        ops = AscendOps(npu, precision, architecture.vocab_size, self.options, config.expert_parallel)
        ops.quantization = config.quantization
        return ops

    def create_arrays(self, ops: Ops) -> Arrays:
        from .ops import AscendOps

        assert isinstance(ops, AscendOps)
        return ops.arrays

    def create_runner(self, model: Transformer, max_tokens: int, max_logit_rows: int) -> Runner:
        from .ops import AscendOps
        from .runner import AscendRunner, GraphRunner

        assert isinstance(model.ops, AscendOps)
        graphs = self.options.graphs and model.architecture.gives_logits
        if graphs and (obstacle := self._eager_because or model.ops.uncapturable):
            logger.info("decoding runs without graphs, which cannot hold %s", obstacle)
            graphs = False
        kind = GraphRunner if graphs else AscendRunner
        return kind(model, max_tokens, max_logit_rows, self._npu)

    async def step(self, batch: Batch, slots: HostSlots) -> Sequence[SlotResult]:
        results = await super().step(batch, slots)
        if any(result.error for result in results):  # it may be the one error that a dying NPU raises
            await self._worker.run(self.check_device)
        return results

    def runs_ahead(self) -> bool:
        return True

    def driver_failure(self, error: Exception) -> str | None:
        return one_line(error) if isinstance(error, RuntimeError) else None  # torch-npu's one kind of error

    def find_fault(self, error: Exception | None) -> str | None:
        return self._npu.fault(error)

    def _check_310p(self, config: LoadConfig) -> None:
        if config.pipeline_parallel_size > 1:
            raise StartupError(
                "--pipeline-parallel-size does not work on a 310P, where HCCL cannot send from one NPU to another; "
                "use --tensor-parallel-size"
            )
        if self.options.fused and (config.max_num_seqs or 0) > _MOST_310P_SEQUENCES:
            raise StartupError(f"a 310P attends to at most {_MOST_310P_SEQUENCES} sequences; lower --max-num-seqs")


def _rules_out_graphs(config: LoadConfig, rank: RankInfo) -> str | None:
    if rank.ranks > 1:
        return "a model that is split across devices"
    if config.gpu_weights_percent != 1:
        return "streamed weights"
    if os.environ.get("ASCEND_LAUNCH_BLOCKING", "0") != "0":  # a replay would wait for the updates that follow it
        return "launches that block (ASCEND_LAUNCH_BLOCKING)"
    return None
