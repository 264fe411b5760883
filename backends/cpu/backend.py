import logging
from typing import Literal

import numpy as np

from ...sampling import Arrays, NumpyArrays
from .. import host
from ..checkpoint import Architecture
from ..errors import StartupError
from ..interface import BackendOptions, LoadConfig, Probe, Speculation
from ..model import Decoder, Ops
from ..model.reference import NumpyOps
from ..stepping import Runner, StepBackend
from .library import Library, built_levels
from .ops import KernelOps
from .panels import Packer
from .runner import ReplayRunner

logger = logging.getLogger(__name__)

_NOT_BUILT = "the C kernels are not built, so slow NumPy runs instead; install a C compiler, then reinstall slotserve"


class CpuOptions(BackendOptions, frozen=True, kw_only=True):
    isa: Literal["auto", "avx512", "avx2", "portable", "numpy"] = "auto"


class CpuBackend(StepBackend):
    Options = CpuOptions
    options: CpuOptions

    default_speculation = Speculation("ngram")
    default_max_num_seqs = 64
    default_max_num_batched_tokens = 96  # enough to fill the multipliers; more only lengthens the gaps in a stream

    @classmethod
    def probe(cls) -> Probe:
        levels = built_levels()
        return Probe(True, f"{levels[0]} kernels, {host.usable_cores()} cores" if levels else _NOT_BUILT, rank=1)

    def create_ops(self, config: LoadConfig, architecture: Architecture) -> Ops:
        levels = [*built_levels(), "numpy"]
        level = levels[0] if self.options.isa == "auto" else self.options.isa
        if level not in levels:
            raise StartupError(f"isa {level!r} is not available here; these are: {', '.join(levels)}")
        # Arithmetic is float32 throughout, so widening the weights would cost memory and change nothing.
        dtype = None if config.dtype in ("auto", "float32") else np.dtype(config.dtype)
        if level != "numpy":
            library = Library(level, config.threads or host.usable_cores())
            return KernelOps(library, Packer(library, dtype))
        if self.options.isa == "auto":
            logger.warning(_NOT_BUILT)
        if dtype is not None or config.threads is not None:
            raise StartupError("--dtype and --threads need the C kernels, and NumPy is running instead")
        return NumpyOps()

    def create_arrays(self, ops: Ops) -> Arrays:
        return NumpyArrays()

    def create_runner(self, decoder: Decoder, max_tokens: int, max_logit_rows: int) -> Runner:
        if isinstance(decoder.ops, KernelOps):
            return ReplayRunner(decoder, decoder.ops, max_tokens, max_logit_rows)
        return super().create_runner(decoder, max_tokens, max_logit_rows)
