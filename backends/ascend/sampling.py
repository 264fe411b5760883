"""Where the sampler runs. Its noise needs exact integers, which not every NPU and CANN release may provide."""

import logging

import torch

from ...sampling import Arrays, NumpyArrays
from ..runtime.sampler_check import find_problem
from ..torch.arrays import TorchArrays
from .arrays import NpuArrays

logger = logging.getLogger(__name__)


def checked_arrays(device: torch.device, vocab_size: int) -> Arrays:
    """The fastest arrays that sample as NumPy does, with a warning for each that does not."""
    choices = (
        (NpuArrays, "sampling on the NPU's vector cores", "the portable sampler runs"),
        (TorchArrays, "sampling on the NPU", "the host samples"),
    )
    for create, name, fallback in choices:
        arrays = create(device)
        if (problem := find_problem(arrays, vocab_size)) is None:
            return arrays
        logger.warning("%s failed its check at load, so %s instead: %s", name, fallback, problem)
    return NumpyArrays()
