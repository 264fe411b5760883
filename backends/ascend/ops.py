"""The torch ops, with each of the chip's fused operators swapped in once it has passed its check at load."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import functional

from ...sampling import Arrays, NumpyArrays
from ..batch import Batch
from ..model import Attention, AttentionShape, Embedding, Function, Rotary, Weight
from ..model.architecture import Activation, Architecture
from ..runtime.selfcheck import trial_batch
from ..torch.arrays import TorchArrays
from ..torch.ops import TorchEmbedding, TorchOps
from .attention_310p import NzAttention
from .attention_a2 import InferAttention
from .backend import AscendOptions
from .chips import Chip
from .masks import Masks
from .rotary import FusedRotary, rotary_operator
from .sampling import checked_arrays
from .vendor import FRACTAL_NZ, Npu

logger = logging.getLogger(__name__)


class AscendOps(TorchOps):
    def __init__(self, npu: Npu, precision: str, architecture: Architecture, options: AscendOptions) -> None:
        super().__init__(npu.device, precision)
        self._npu, self._api, self._architecture = npu, npu.api, architecture
        self._fused, self._is_310p = options.fused, npu.chip is Chip.P310
        self.block_size = options.block_size
        # A 310P's operators need much workspace, and the vendor's own server leaves them half too.
        self.cache_share = options.cache_share or (0.5 if self._is_310p else 0.9)
        self.arrays: Arrays = (
            NumpyArrays()
            if options.sampler == "host"
            else checked_arrays(TorchArrays(self.device), architecture.vocab_size)
        )
        self._masks = Masks(npu)
        self._swiglus: dict[int, Function] = {}
        self._reported: set[str] = set()

    def free_memory(self) -> int:
        self._api.npu.empty_cache()
        return int(self._api.npu.mem_get_info(self.device)[0])

    def embedding(self, weight: Weight, scale: float) -> Embedding:
        return _Embedding(self.weight(weight), scale, self._linear)

    def linear(self, weight: Weight, bias: Weight | None = None) -> Function:
        return self._linear(self.weight(weight), None if bias is None else self.weight(bias))

    def norm(self, weight: Weight, eps: float) -> Function:
        portable, size = partial(super().norm, weight, eps), len(weight)
        if not self._fused or (self._is_310p and size * self.dtype.itemsize < 32):
            return portable()

        def fused() -> Function:
            rms_norm, scale = self._api.npu_rms_norm, self.weight(weight)
            return lambda tensor: rms_norm(tensor.contiguous().view(-1, size), scale, eps)[0].view(tensor.shape)

        return self.check.function("npu_rms_norm", fused, portable, size)

    def rotary(self, table: Weight, head_size: int) -> Rotary:
        portable, name = partial(super().rotary, table, head_size), rotary_operator(self._npu.chip, table.shape[1])
        if not self._fused or name is None:
            return portable()
        widths = (self._architecture.heads * head_size, self._architecture.kv_heads * head_size)
        return self.check.rotary(
            name, lambda: FusedRotary(self._npu, self.weight(table), head_size), portable, widths, len(table)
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

    def gate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        """A width is checked when first seen, which is in the steps that measure memory at load."""
        width = gate_up.shape[1]
        if not self._fused or activation != "silu" or (self._is_310p and width % 32):
            return super().gate(gate_up, activation)
        if width not in self._swiglus:
            api, portable = self._api, partial(super().gate, activation=activation)
            self._swiglus[width] = self.check.function(
                "npu_swiglu", lambda: lambda tensor: api.npu_swiglu(tensor.contiguous()), lambda: portable, width
            )
        gated: Tensor = self._swiglus[width](gate_up)
        return gated

    def to_float(self, tensor: Tensor) -> Any:
        """For the host, logits are widened after the transfer, which halves it."""
        return tensor.cpu().float().numpy() if self.arrays.shares_host_memory else tensor.float()

    def _linear(self, matrix: Tensor, bias: Tensor | None) -> Function:
        def using(stored: Tensor) -> Function:
            return lambda tensor: functional.linear(tensor, stored, bias)

        if not (self._fused and self._is_310p) or 1 in matrix.shape:
            return using(matrix)
        outputs, inputs = matrix.shape
        return self.check.function(
            "npu_format_cast of weights to NZ",
            lambda: using(self._api.npu_format_cast(matrix, FRACTAL_NZ)),
            lambda: using(matrix),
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
