import logging

import torch

from ....sampling import Arrays
from ...errors import StartupError
from ...model import Transformer
from ...runtime.runner import Runner
from ..device import Device
from ..ops import TorchOps
from ..parallel.stage import Stage
from ..runner import AcceleratorRunner
from .graphs import GraphRunner

logger = logging.getLogger(__name__)


class Cuda(Device):
    cache_share = 0.9
    runs_ahead = True
    _has_kernels = False

    def select(self) -> None:
        torch.cuda.set_device(self.place)

    def free_memory(self) -> int:
        return int(torch.get_device_module(self.place).mem_get_info(self.place)[0])

    def has_bfloat16(self) -> bool:
        return bool(torch.cuda.get_device_properties(self.place).major >= 8)  # older ones only emulate it

    def create_ops(self, precision: str) -> TorchOps:
        properties = torch.cuda.get_device_properties(self.place)
        has_fp8 = (properties.major, properties.minor) >= (8, 9) and precision != "float32"
        if self.options.fp8_products and not (has_fp8 and self.options.triton is not False):
            raise StartupError("option fp8_products needs compute capability 8.9, a 16-bit dtype and Triton")
        if self.options.triton is False:
            return super().create_ops(precision)
        try:
            from .ops import TritonOps
        except ImportError as error:
            problem = f"Triton cannot be imported ({error}); pip install triton"
            if self.options.triton or self.options.cuda_graphs or self.options.fp8_products:
                raise StartupError(problem) from None
            logger.warning("the portable operators run, without CUDA graphs, because %s", problem)
            return super().create_ops(precision)
        self._has_kernels = True
        ops = TritonOps(self.place, precision, properties.multi_processor_count)
        ops.packing.fp8_products = has_fp8 and self.options.fp8_products is not False
        return ops

    def create_arrays(self, vocab_size: int) -> Arrays:
        if not self._has_kernels:
            return super().create_arrays(vocab_size)
        from .sampling import checked_arrays

        return checked_arrays(self.place, vocab_size)

    def create_runner(self, model: Transformer, max_tokens: int, max_logit_rows: int) -> Runner:
        obstacle = self._graph_obstacle(model)
        if obstacle and self.options.cuda_graphs:
            raise StartupError(f"option cuda_graphs cannot be honoured, because {obstacle}; leave it unset")
        if obstacle:
            logger.info("steps run without CUDA graphs, because %s", obstacle)
        if isinstance(model, Stage) and model.layout.pp_size == 1:
            # Each host has its own options, and each rank its own checks, so the ranks have yet to agree.
            return GraphRunner(model, max_tokens, max_logit_rows, model.collectives, capturable=not obstacle)
        return (AcceleratorRunner if obstacle else GraphRunner)(model, max_tokens, max_logit_rows)

    def _graph_obstacle(self, model: Transformer) -> str | None:
        if self.options.cuda_graphs is False:
            return "option cuda_graphs is off"
        if not self._has_kernels:
            return "they need the Triton kernels"
        if isinstance(model, Stage) and model.layout.pp_size > 1:
            return "pipeline stages send and receive in the middle of a pass"
        from .ops import TritonOps

        assert isinstance(model.ops, TritonOps)
        return model.ops.graph_obstacle

    def fault(self) -> str | None:
        # After an illegal access or a lost device, every later call in the process fails. Other errors pass.
        try:
            torch.cuda.synchronize(self.place)
        except RuntimeError as error:
            return str(error).partition("\n")[0]
        return None
