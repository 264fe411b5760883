from importlib.util import find_spec

from ...sampling import Arrays
from ..checkpoint import Architecture
from ..interface import LoadConfig, Probe
from ..model import Ops
from ..stepping import StepBackend


class TorchBackend(StepBackend):
    @classmethod
    def probe(cls) -> Probe:
        if find_spec("torch") is None:
            return Probe(False, "torch is not installed; pip install 'slotserve[torch]'")
        return Probe(True, "torch on the CPU")

    def create_ops(self, config: LoadConfig, architecture: Architecture) -> Ops:
        import torch

        from .ops import TorchOps

        if config.threads is not None:
            torch.set_num_threads(config.threads)
        self._device = torch.device("cpu")
        return TorchOps(self._device, "float32" if config.dtype == "auto" else config.dtype)

    def create_arrays(self, ops: Ops) -> Arrays:
        from .arrays import TorchArrays

        return TorchArrays(self._device)
