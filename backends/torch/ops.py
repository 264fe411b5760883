"""`Ops` from stock torch operators, which run on any device. Subclasses swap in fused ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from ...sampling import Arrays
from ..batch import Batch, Ints
from ..checkpoint.quantized import Matrix, Quantized, parts_with_biases
from ..machine import host
from ..model import (
    Activation,
    Attention,
    AttentionShape,
    EagerOps,
    Embedding,
    Experts,
    Function,
    Gating,
    LookupKey,
    Movable,
    QuantizedExperts,
    Rotary,
    RotaryShape,
    Weight,
    WeightMover,
)
from ..model.recurrence import Recurrence, RecurrenceSpec
from ..runtime.context_share import WHOLE, ContextShare
from ..runtime.recurrence import portable_recurrence
from ..runtime.selfcheck import SelfCheck
from .arrays import TorchArrays, upload
from .attention import PortableAttention
from .moving import TorchMover, off_device
from .options import BLOCK_SIZE
from .packed import PackedMatrix, PackedProduct, Product, SideBySide
from .partial_attention import AllRanks, PartialAttention, PartialFactory, PortablePartial
from .recurrence import TorchFramework
from .step import TorchStep


class TorchOps(EagerOps):
    block_size = BLOCK_SIZE
    context_share = WHOLE
    cache_share = 0.5
    fp8_cache = False
    packed_weights: bool | None = None  # None packs only what has a kernel

    def __init__(self, device: torch.device, precision: str) -> None:
        self.device = device
        self.in_host_memory = device.type in ("cpu", "mps")
        self.precision = precision
        self.dtype: torch.dtype = getattr(torch, precision)
        self.arrays: Arrays = TorchArrays(device)  # the sampler's, which work on what `to_float` gives
        self.check = SelfCheck(self, self.weight, lambda tensor: tensor.float().cpu().numpy())

    def weight(self, weight: Weight) -> Tensor:
        return self._on_host(weight).to(self.device)

    def constant(self, array: NDArray[Any]) -> Tensor:
        return torch.tensor(array).to(self.device)

    def _on_host(self, weight: Weight) -> Tensor:
        weight = np.require(weight, requirements=["C", "W"])
        if weight.dtype.name == "bfloat16":  # torch cannot read NumPy's
            return torch.from_numpy(weight.view(np.int16)).view(torch.bfloat16).to(self.dtype)
        return torch.from_numpy(weight).to(self.dtype)

    def weight_mover(self) -> WeightMover:
        return TorchMover(self.device, self._on_host)

    def free_memory(self) -> int:
        return host.free_memory()

    def prepare(self, batch: Batch) -> TorchStep:
        return TorchStep(batch, self.device)

    def embedding(self, weight: Weight, scale: float) -> Embedding:
        return TorchEmbedding(self.weight(weight), scale)

    def lookup(self, table: Weight, by: LookupKey) -> Callable[[TorchStep], Tensor]:
        rows = self.weight(table)
        if by == "token_types":
            return lambda step: functional.embedding(step.upload(step.batch.token_types.astype(np.int64)), rows)
        return lambda step: functional.embedding(step.positions if by == "positions" else step.adapters, rows)

    def product(self, matrix: Tensor, bias: Tensor | None = None) -> Function:
        return lambda tensor: functional.linear(tensor, matrix, bias)

    def quantized_embedding(self, matrix: Matrix, scale: float) -> Embedding:
        if isinstance(matrix, Quantized) and matrix.input_order is None and (product := self.pack(matrix, None)):
            return TorchEmbedding(product, scale)
        return super().quantized_embedding(matrix, scale)

    def quantized_linear(self, matrix: Matrix, bias: Weight | None = None) -> Function:
        if not self.may_pack:
            return super().quantized_linear(matrix, bias)
        return cast(Function, SideBySide([self._part(*each) for each in parts_with_biases(matrix, bias)]))

    def _part(self, part: Weight | Quantized, bias: Weight | None) -> Function:
        return (isinstance(part, Quantized) and self.pack(part, bias)) or self.linear(self.widen(part), bias)

    def movable_linear(self, matrix: Matrix, bias: Weight | None) -> Movable | None:
        pieces = parts_with_biases(matrix, bias)
        products = [packed for part, own in pieces if isinstance(part, Quantized) and (packed := self.pack(part, own))]
        return off_device(SideBySide([*products])) if len(products) == len(pieces) else None

    def quantized_experts(self, weights: QuantizedExperts, activation: Gating) -> Experts:
        return (self.packed_experts if self.packed_weights else super().quantized_experts)(weights, activation)

    @property
    def may_pack(self) -> bool:
        return bool(self.packed_weights)

    def pack(self, matrix: Quantized, bias: Weight | None) -> Product | None:
        """None if it is to be widened. A few rows of the first matrix of each layout are checked."""
        few = matrix.rows(slice(64))
        if self.packed_weights and self.check.agree(
            f"the packed {matrix.bits}-bit product",
            matrix.layout,
            lambda: cast(Function, self.packed_product(few, None)),
            lambda: self.linear(few.dense()),
            lambda product: [product(self.check.random(3, matrix.inputs))],
        ):
            return self.packed_product(matrix, bias)
        return None

    def packed_product(self, matrix: Quantized, bias: Weight | None) -> PackedProduct:
        offset = None if bias is None else self.weight(bias)
        return PackedProduct(PackedMatrix.upload(matrix, self.device), offset, self.dtype)

    def norm(self, weight: Weight, eps: float) -> Function:
        scale = self.weight(weight)
        return lambda tensor: functional.rms_norm(
            tensor.unflatten(1, (-1, len(scale))), scale.shape, scale, eps
        ).flatten(1)

    def layer_norm(self, weight: Weight, bias: Weight, eps: float) -> Function:
        scale, offset = self.weight(weight), self.weight(bias)
        return lambda tensor: functional.layer_norm(tensor, scale.shape, scale, offset, eps)

    def rotary(self, table: Weight, shape: RotaryShape) -> Rotary:
        angles = self.weight(table)
        pairs = table.shape[1] // 2

        def turn(tensor: Tensor, step: TorchStep) -> Tensor:
            cos, sin = step.once(("angles", id(angles)), lambda: angles[step.positions][:, None].chunk(2, dim=-1))
            heads = tensor.unflatten(1, (-1, shape.head_size))
            first, second, rest = heads[..., :pairs], heads[..., pairs : 2 * pairs], heads[..., 2 * pairs :]
            return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1).flatten(1)

        return lambda queries, keys, step: (turn(queries, step), turn(keys, step))

    @property
    def coarsest_precision(self) -> str:
        return self.quantization or ("int8" if self.fp8_cache else self.precision)

    def cached(self, shape: AttentionShape) -> AttentionShape:
        return replace(shape, fp8_cache=self.fp8_cache)

    def attention(self, shape: AttentionShape) -> Attention:
        return PortableAttention(self.cached(shape), self.block_size, self.device, self.dtype)

    def attend_to_all(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        return functional.scaled_dot_product_attention(queries[None], keys[None], values[None], scale=scale)[0]

    def share_context(self, share: ContextShare) -> None:
        """Call it before the model is built. A block then spans the ranks, and each holds as much of it as before."""
        self.context_share = share
        self.block_size *= share.ranks

    def partial_attention(self, shape: AttentionShape) -> PartialAttention:
        """Attention over this rank's share of each context."""
        share = self.context_share
        return PortablePartial(self.cached(shape), share, self.block_size // share.ranks, self.device, self.dtype)

    def partial_agrees(self, name: str, fused: PartialFactory, shape: AttentionShape) -> bool:
        """Whether the parts that `fused` would give on all the ranks merge into the portable attention."""
        merged = partial(AllRanks, fused, self.context_share)
        return isinstance(self.check.attention(name, merged, partial(TorchOps.attention, self), shape), AllRanks)

    def recurrence(self, spec: RecurrenceSpec) -> Recurrence:
        return portable_recurrence(spec, TorchFramework(self.device, self.dtype))

    def activate(self, tensor: Tensor, activation: Activation) -> Tensor:
        if activation == "silu":
            return functional.silu(tensor)
        if activation == "sigmoid":
            return tensor.sigmoid()
        if activation == "tanh":
            return tensor.tanh()
        return functional.gelu(tensor, approximate="tanh" if activation == "gelu_tanh" else "none")

    def softmax(self, tensor: Tensor) -> Tensor:
        return tensor.float().softmax(dim=1)

    def top_columns(self, tensor: Tensor, count: int) -> Tensor:
        return tensor.float().topk(count, dim=1).indices

    def take_columns(self, tensor: Tensor, columns: Tensor) -> Tensor:
        return tensor.gather(1, columns)

    def concatenate(self, tensors: list[Tensor], axis: int = 0) -> Tensor:
        return torch.cat(tensors, axis)

    def transposed(self, tensor: Tensor) -> Tensor:
        return tensor.transpose(0, 1)

    def zeros_like(self, tensor: Tensor) -> Tensor:
        return torch.zeros_like(tensor)

    def cast(self, tensor: Tensor, like: Tensor) -> Tensor:
        return tensor.to(like.dtype)

    def to_host(self, tensor: Tensor) -> NDArray[Any]:
        return tensor.cpu().numpy()

    def split(self, tensor: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
        return torch.split(tensor, list(widths), dim=1)

    def select(self, tensor: Tensor, rows: Ints) -> Tensor:
        return tensor[upload(rows.astype(np.int64), self.device)]

    def to_float(self, tensor: Tensor) -> Tensor:
        return tensor.float()


@dataclass(frozen=True)
class TorchEmbedding:
    table: Tensor | Product
    scale: float

    def __call__(self, step: TorchStep) -> Tensor:
        rows = self.rows(step.tokens)
        return rows if self.scale == 1 else rows * self.scale

    def rows(self, tokens: Tensor) -> Tensor:
        """Unscaled."""
        return functional.embedding(tokens, self.table) if isinstance(self.table, Tensor) else self.table.rows(tokens)

    def as_head(self) -> Function:
        table = self.table
        return (lambda tensor: functional.linear(tensor, table)) if isinstance(table, Tensor) else table
