"""Where the sampler runs. Its noise needs exact integers, which not every NPU and CANN release may provide."""

import torch

from ...sampling import Arrays, NumpyArrays
from ..runtime.sampler_check import passes_check
from ..torch.arrays import TorchArrays
from .arrays import NpuArrays


def checked_arrays(device: torch.device, vocab_size: int) -> Arrays:
    """The fastest arrays that sample as NumPy does, with a warning for each that does not."""
    choices = (
        (NpuArrays, "sampling on the NPU's vector cores", "the portable sampler runs"),
        (TorchArrays, "sampling on the NPU", "the host samples"),
    )
    for create, name, fallback in choices:
        arrays = create(device)
        if passes_check(arrays, vocab_size, name, fallback):
            return arrays
    return NumpyArrays()
