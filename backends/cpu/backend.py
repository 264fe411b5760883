import logging
from typing import Literal

import numpy as np

from ...sampling import Arrays, NumpyArrays
from ..errors import StartupError
from ..interface import BackendOptions, LoadConfig, Probe, Speculation
from ..machine import host
from ..model import Architecture, Ops, Transformer
from ..model.reference import NumpyOps
from ..runtime.backend import StepBackend
from ..runtime.runner import Runner
from .arrays import KernelArrays
from .library import bfloat16_level, built_levels, shared_library
from .ops import KernelOps
from .panels import Format, Packer
from .runner import ReplayRunner

logger = logging.getLogger(__name__)

_NOT_BUILT = "the C kernels are not built, so slow NumPy runs instead; install a C compiler, then reinstall slotserve"


class CpuOptions(BackendOptions, frozen=True, kw_only=True):
    isa: Literal["auto", "avx512vnni", "avx512", "avx2", "dotprod", "portable", "numpy"] = "auto"
    kv_dtype: Literal["float32", "float16"] = "float32"
    arithmetic: Literal["float32", "bfloat16"] = "float32"  # of the products in linear layers


class CpuBackend(StepBackend):
    Options = CpuOptions
    options: CpuOptions

    honours = StepBackend.honours | {"quantization"}
    device_name = "the machine"
    default_speculation = Speculation("ngram", optional=True)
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
        if level != "numpy":
            return self._kernel_ops(config, level)
        if self.options.isa == "auto":
            logger.warning(_NOT_BUILT)
        asked = config.dtype not in ("auto", "float32") or config.threads or config.quantization
        if asked or self.options != CpuOptions(isa=self.options.isa):
            raise StartupError("--dtype, --threads, --quantization and the cpu options need the C kernels, not NumPy")
        return NumpyOps()

    def _kernel_ops(self, config: LoadConfig, level: str) -> KernelOps:
        converted = None
        precision = str(self.options.kv_dtype)
        if config.quantization and self.options.arithmetic != "float32":
            raise StartupError(
                f"--quantization {config.quantization} has its own arithmetic; unset the arithmetic option"
            )
        if self.options.arithmetic == "bfloat16":
            level = bfloat16_level(level)
            if level != "avx512vnni":
                logger.warning("without this processor's own bf16 instructions, bfloat16 arithmetic is only slower")
            converted = Format.BFLOAT16_PAIRS
            precision = "bfloat16"
        elif config.quantization:
            converted = Format.INT8
            precision = config.quantization
        # Plain weights are widened as they are read, so holding them as float32 would cost memory and change nothing.
        dtype = None if config.dtype in ("auto", "float32") else np.dtype(config.dtype)
        library = shared_library(level, config.threads or host.usable_cores())
        cache_format = Format[self.options.kv_dtype.upper()]
        return KernelOps(
            library,
            Packer(library, dtype, converted),
            cache_format,
            precision,
            int4=config.quantization == "int4",
            widens=config.dtype == "float32",
        )

    def create_arrays(self, ops: Ops) -> Arrays:
        return KernelArrays(ops.library) if isinstance(ops, KernelOps) else NumpyArrays()

    def create_runner(self, model: Transformer, max_tokens: int, max_logit_rows: int) -> Runner:
        if isinstance(model.ops, KernelOps):
            return ReplayRunner(model, model.ops, max_tokens, max_logit_rows)
        return super().create_runner(model, max_tokens, max_logit_rows)
