"""The torch ops, with each of the chip's fused operators swapped in once it has passed its check at load."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from ...sampling import NumpyArrays
from ..batch import Batch
from ..model import Activation, Attention, AttentionShape, Embedding, Function, Rotary, RotaryShape, Weight
from ..runtime.synthetic import trial_batch
from ..torch.ops import TorchEmbedding, TorchOps
from .attention_310p import NzAttention
from .attention_a2 import InferAttention
from .chips import Chip
from .masks import Masks
from .options import AscendOptions
from .rotary import FusedRotary, rotary_operator
from .sampling import checked_arrays
from .vendor import FRACTAL_NZ, Npu

logger = logging.getLogger(__name__)


class AscendOps(TorchOps):
    def __init__(self, npu: Npu, precision: str, vocab_size: int, options: AscendOptions) -> None:
        super().__init__(npu.device, precision)
        self._npu = npu
        self._api = npu.api
        self._fused = options.fused
        self._is_310p = npu.chip is Chip.P310
        self.block_size = options.block_size
        # A 310P's operators need much workspace, and the vendor's own server leaves them half too.
        self.cache_share = options.cache_share or (0.5 if self._is_310p else 0.9)
        self.arrays = NumpyArrays() if options.sampler == "host" else checked_arrays(self.device, vocab_size)
        self._masks = Masks(npu)
        self._reported: set[str] = set()

    def free_memory(self) -> int:
        self._api.npu.empty_cache()
        return int(self._api.npu.mem_get_info(self.device)[0])

    def embedding(self, weight: Weight, scale: float) -> Embedding:
        return _Embedding(self.weight(weight), scale, self.resident_product)

    def norm(self, weight: Weight, eps: float) -> Function:
        portable = partial(super().norm, weight, eps)
        size = len(weight)
        if not self._fused or (self._is_310p and size * self.dtype.itemsize < 32):
            return portable()

        def fused() -> Function:
            rms_norm, scale = self._api.npu_rms_norm, self.weight(weight)
            return lambda tensor: rms_norm(tensor.contiguous().view(-1, size), scale, eps)[0].view(tensor.shape)

        return self.check.function("npu_rms_norm", fused, portable, size)

    def rotary(self, table: Weight, shape: RotaryShape) -> Rotary:
        portable = partial(super().rotary, table, shape)
        name = rotary_operator(self._npu.chip, table.shape[1])
        if not self._fused or name is None:
            return portable()
        return self.check.rotary(
            name,
            lambda: FusedRotary(self._npu, self.weight(table), shape.head_size),
            portable,
            shape.widths,
            len(table),
        )

    def attention(self, shape: AttentionShape) -> Attention:
        portable = super().attention
        if not self._fused:
            return portable(shape)
        kind = NzAttention if self._is_310p else InferAttention
        if lacking := kind.lacks(shape):
            if lacking not in self._reported:
                self._reported.add(lacking)
                logger.warning("this NPU has no fused attention for %s, so the portable operator runs instead", lacking)
            return portable(shape)

        def fused(shape: AttentionShape) -> Attention:
            return kind(shape, self.block_size, self.dtype, self._npu, self._masks)

        attention = self.check.attention(kind.name, fused, portable, shape)
        if isinstance(attention, NzAttention) and not self._copies_agree(fused, portable, replace(shape, group=0)):
            return portable(shape)
        return attention

    def gate(self, activation: Activation, width: int) -> Function:
        portable = partial(super().gate, activation, width)
        if not self._fused or activation != "silu" or (self._is_310p and 2 * width % 32):
            return portable()
        api = self._api
        return self.check.function(
            "npu_swiglu", lambda: lambda tensor: api.npu_swiglu(tensor.contiguous()), portable, 2 * width
        )

    def to_float(self, tensor: Tensor) -> Any:
        """For the host, logits are widened after the transfer, which halves it."""
        return tensor.cpu().float().numpy() if self.arrays.shares_host_memory else tensor.float()

    def resident_product(self, matrix: Tensor, bias: Tensor | None = None) -> Function:
        if not (self._fused and self._is_310p) or 1 in matrix.shape:
            return self.product(matrix, bias)
        outputs, inputs = matrix.shape
        return self.check.function(
            "npu_format_cast of weights to NZ",
            lambda: self.product(self._api.npu_format_cast(matrix, FRACTAL_NZ), bias),
            lambda: self.product(matrix, bias),
            inputs,
            outputs,
            bias is not None,
        )

    def _copies_agree(
        self,
        fused: Callable[[AttentionShape], Attention],
        portable: Callable[[AttentionShape], Attention],
        shape: AttentionShape,
    ) -> bool:
        """Fills a block, copies it, and decodes from the copy and from the original."""
        size = self.block_size
        widths = [heads * shape.head_size for heads in (shape.heads, shape.kv_heads, shape.kv_heads)]
        fill, decode = trial_batch([(0, size - 1)], size), trial_batch([(size - 1, 1)] * 2, size)
        original, copy = np.split(decode.block_tables[0, :, 0], 2)

        def run(attention: Attention, batch: Batch) -> Any:
            queries, keys, values = self.split(self.check.random(len(batch.tokens), sum(widths)), widths)
            return attention(queries, keys, values, self.prepare(batch))

        def trial(attention: Attention) -> list[Tensor]:
            attention.allocate(int(decode.block_tables.max()) + 1)
            run(attention, fill)
            attention.copy_blocks(original, copy)
            return [run(attention, decode)]

        return self.check.agree("copying NZ cache blocks", shape, lambda: fused(shape), lambda: portable(shape), trial)


@dataclass(frozen=True)
class _Embedding(TorchEmbedding):
    linear: Callable[[Tensor, None], Function]

    def as_head(self) -> Function:
        """On a 310P this makes an NZ copy, since the lookup needs the plain table."""
        return self.linear(self.table, None)
