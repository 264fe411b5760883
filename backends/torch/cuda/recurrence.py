"""Launches of the convolution and the scans. Decoding and prompts are launched apart, so a batch may mix them."""

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from ...model.recurrence import Convolution, DeltaRule, RecurrenceSpec, SelectiveScan
from ...runtime.recurrence import Stateful
from ..recurrence import TorchFramework
from .chunks import CHUNK
from .kernels import recurrence
from .step import KernelStep

_TILE_SIZE = 4096  # the most of a state, or of a convolution's result, that one program holds
_SEQUENCES_AT_ONCE = 8  # so many prompts fill a GPU. A graph has many empty rows, and none should cost a program


def triton_recurrence(spec: RecurrenceSpec, framework: TorchFramework) -> "TritonConvolution | TritonScan":
    return TritonConvolution(spec, framework) if isinstance(spec, Convolution) else TritonScan(spec, framework)


class TritonConvolution(Stateful):
    def __init__(self, spec: Convolution, framework: TorchFramework) -> None:
        super().__init__(framework, spec.weight[1:].size)
        self._weight, self._bias = framework.upload(np.ascontiguousarray(spec.weight)), framework.upload(spec.bias)
        self._silu = spec.silu

    def __call__(self, step: KernelStep, *inputs: Tensor) -> Tensor:
        (tensor,) = inputs
        output = tensor.new_empty(tensor.shape)
        channels, held = tensor.shape[1], len(self._weight) - 1
        for table, tokens, width in ((step.chunks.singles, 1, 512), (step.chunks.chunks, CHUNK, _TILE_SIZE // CHUNK)):
            if len(table):
                recurrence.convolve[len(table), cdiv(channels, width)](
                    *(output, tensor, tensor.stride(0), self._weight, self._bias, self.states, table),
                    channels=channels,
                    held=held,
                    padded_held=next_power_of_2(held),
                    silu=self._silu,
                    tile_tokens=tokens,
                    tile_width=width,
                )
        return output


class TritonScan(Stateful):
    def __init__(self, spec: DeltaRule | SelectiveScan, framework: TorchFramework) -> None:
        super().__init__(framework, spec.shape.state_size)
        self._shape = shape = spec.shape
        skip, limits = (
            (spec.skip, spec.step_limits) if isinstance(spec, SelectiveScan) else (0 * spec.decay.bias, (0, 0))
        )
        self._heads_table = framework.upload(np.stack([*spec.decay, skip], axis=1))
        self._limits = [min(float(limit), float(np.finfo(np.float32).max)) for limit in limits]
        key_width = max(next_power_of_2(shape.key_size), 16)  # the least that a product takes
        self._tile_width = max(min(_TILE_SIZE // key_width, next_power_of_2(shape.value_size), 64), 16)
        self._sizes = {
            "heads": shape.heads,
            "sharing": shape.heads // shape.key_heads,
            "key_size": shape.key_size,
            "key_width": key_width,
        }
        # TF32 has the range that states need, and as many digits as a 16-bit model's other products.
        self._precision = "ieee" if framework.dtype == torch.float32 else "tf32"

    def __call__(self, step: KernelStep, *inputs: Tensor) -> Tensor:
        queries, keys, values, steps, strengths = (*inputs, None)[:5]
        assert values is not None
        output = values.new_empty(values.shape)
        tensors = (queries, keys, values, steps, strengths)
        strides = (0 if tensor is None else tensor.stride(0) for tensor in tensors)
        arguments = (output, *tensors, *strides, self._heads_table, self.states)
        sizes = {**self._sizes, "value_size": self._shape.value_size, "tile_width": self._tile_width}
        tiles, heads = cdiv(self._shape.value_size, self._tile_width), self._shape.heads
        singles, firsts, chunks = step.chunks
        if len(singles):
            recurrence.scan_token[tiles, heads, len(singles)](*arguments, singles, *self._limits, **sizes)
        if len(firsts):
            inverses = None if strengths is None else self._invert(chunks, inputs[1], inputs[3], strengths)
            recurrence.scan_chunks[tiles, heads, min(len(firsts), _SEQUENCES_AT_ONCE)](
                *(*arguments, firsts, *self._limits, inverses, len(firsts)),
                **sizes,
                chunk=CHUNK,
                precision=self._precision,
                num_warps=8,  # with fewer, far more registers spill
                num_stages=1,
            )
        return output

    def _invert(self, chunks: Tensor, *tensors: Tensor) -> Tensor:
        """Takes keys, time steps and strengths. Gives each token's row of its chunk's matrix, for each head."""
        inverses = chunks.new_empty((len(tensors[0]), self._shape.heads, CHUNK), dtype=torch.float32)
        recurrence.invert_chunks[len(chunks), self._shape.heads](
            *(inverses, *tensors, *(tensor.stride(0) for tensor in tensors), self._heads_table, chunks),
            **self._sizes,
            levels=CHUNK.bit_length() - 1,
            precision=self._precision,
        )
        return inverses
