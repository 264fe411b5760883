"""The sampler's primitives, from operators that CANN runs on the NPU's vector cores.

The usual ones fall to its few control cores (the AI CPU): every shift, 64-bit logic on a 310P, `gather` and `scatter`
along a vocabulary, and most indexing by two tensors. `index_select`, `index_copy_`, and `put_` of floats do not.
CANN's docs list no `index_copy_` for the 310P, but its source has a path there, which the vendor's own server takes.
"""

import numpy as np
import torch
from torch import Tensor

from ...sampling.noise import MIX_MULTIPLIERS
from ..torch.arrays import TorchArrays


class NpuArrays(TorchArrays):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._multipliers = [self._constant(value) for value in MIX_MULTIPLIERS]
        self._high_bits = {shift: self._constant(-(1 << shift)) for shift in (15, 16)}
        self._low_bits = {count: self._constant((1 << count) - 1) for count in (16, 17)}

    def to_float(self, array: Tensor) -> Tensor:
        """A 310P has no direct cast from int64. The sampler converts only token ids, which fit in 32 bits."""
        return (array.int() if array.dtype == torch.int64 else array).float()

    def take(self, array: Tensor, index: Tensor) -> Tensor:
        return self.take_from_rows(array, self.arange(len(array)), index)

    def take_from_rows(self, array: Tensor, rows: Tensor, index: Tensor) -> Tensor:
        return array.reshape(-1).index_select(0, _offsets(array, rows[:, None], index)).view(index.shape)

    def put(self, array: Tensor, index: Tensor, values: Tensor) -> None:
        array.put_(_offsets(array, self.arange(len(array))[:, None], index), values)

    def add_at(self, array: Tensor, index: Tensor, values: Tensor) -> None:
        array.put_(_offsets(array, self.arange(len(array))[:, None], index), values, accumulate=True)

    def assign(self, array: Tensor, index: tuple[Tensor, ...], values: Tensor) -> None:
        if array.dtype not in (torch.float32, torch.int32):  # a few seeds and flags, which `index_put_` does handle
            super().assign(array, index, values)
        elif len(index) == 1:
            array.index_copy_(0, index[0], values)
        else:
            array.view(-1).index_copy_(0, _offsets(array, *index), values.reshape(-1))

    def hashes(self, keys: Tensor, tokens: Tensor) -> Tensor:
        """The shared hash in int32, whose sums and products wrap as the unsigned ones do."""
        words = keys.view(torch.int32)  # each key's low word, then its high one
        hashes = self._mix(self._mix(tokens.int() ^ words[:, 0:1]) + words[:, 2:3])
        return self._shift_right(hashes, 16).float() * 2.0**16 + (hashes & self._low_bits[16]).float()

    def _mix(self, value: Tensor) -> Tensor:
        value = (value ^ self._shift_right(value, 16)) * self._multipliers[0]
        value = (value ^ self._shift_right(value, 15)) * self._multipliers[1]
        return value ^ self._shift_right(value, 15)

    def _shift_right(self, value: Tensor, shift: int) -> Tensor:
        """An unsigned shift. The 17 bits at most that stay are exact in float32, where a product moves them down."""
        signed = ((value & self._high_bits[shift]).float() * 2.0**-shift).int()
        return signed & self._low_bits[32 - shift]

    def _constant(self, value: int) -> Tensor:
        """Kept on the device, since torch-npu would upload a Python integer at each use."""
        return self.upload(np.array([value], np.int32))


def _offsets(array: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Where `array[rows, columns]` lie in the flattened array."""
    return (rows * array.shape[1] + columns).reshape(-1)
