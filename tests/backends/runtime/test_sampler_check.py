"""The check at load passes sound arrays, and notices each primitive that is not."""

import numpy as np
import pytest
import torch

from slotserve.backends.runtime.sampler_check import find_problem
from slotserve.backends.torch.arrays import TorchArrays

CPU = torch.device("cpu")


def missing(*arguments):
    raise RuntimeError("no such operator")


WRONG = {
    "argmax": lambda self, array: array.shape[1] - 1 - array.flip(1).argmax(dim=1, keepdim=True),
    "to_float": lambda self, array: array.half().float(),
    "to_int32": lambda self, array: array.int() * 0,  # only the ids kept on the device go through it
    "put": lambda *arguments: None,
    "add_at": lambda self, array, index, values: self.put(array, index, self.take(array, index) + values),
    "assign": lambda *arguments: None,
    "top": lambda self, array, count: array.topk(count, largest=False),
    "row_sum": lambda self, array: array.amax(dim=1, keepdim=True),
    "log_softmax": lambda self, logits: logits.bfloat16().log_softmax(dim=1).float(),
    "log1p": missing,
    "mask": lambda self, logits, rows, bits: TorchArrays.mask(self, logits, rows, bits & np.int32(2**31 - 1)),
}


@pytest.mark.parametrize("primitive", WRONG)
def test_each_wrong_primitive_is_noticed(primitive):
    assert find_problem(type("Spoilt", (TorchArrays,), {primitive: WRONG[primitive]})(CPU), 5001)


@pytest.mark.parametrize("vocab_size", [8, 32, 203, 151_936])
def test_sound_arrays_pass(vocab_size):
    assert find_problem(TorchArrays(CPU), vocab_size) is None
