"""Attention on 310P: NNAL's operators, over a float16 cache in the NZ format."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..batch import Batch, Ints
from ..kv import Rows
from ..model import AttentionShape
from ..model.stores import Reading
from ..runtime.graphs import only_decodes
from ..torch.arrays import upload, upload_rows
from ..torch.attention import PortableAttention
from ..torch.step import TorchStep
from .masks import TILE, Masks
from .step import AscendStep
from .vendor import FRACTAL_NZ, Npu

_KERNEL_BLOCK_SIZES = (128, 64)
_MOST_PER_HEAD = 16384  # a kernel block's tokens times the head size, and also the heads times it
_MOST_HEADS = 256
_FLASH_MASK, _SPLITFUSE_MASK = 3, 5  # each operator's name for a fixed causal mask


class NzAttention:
    """Keys and values are each `[kernel blocks, features / 16, tokens, 16]`.

    The scheduler's block p is the kernel blocks from `p * split` on, so a token's slot is the same in both.
    """

    name = (
        "one of _npu_reshape_and_cache, _npu_flash_attention_v3, _npu_paged_attention "
        "and _npu_paged_attention_splitfuse_v2"
    )

    def __init__(self, shape: AttentionShape, block_size: int, dtype: torch.dtype, npu: Npu, masks: Masks) -> None:
        self.shape, self.block_size, self.dtype = shape, block_size, dtype
        self.block_bytes = 2 * block_size * shape.kv_heads * shape.head_size * dtype.itemsize
        self._api, self._device, self._masks = npu.api, npu.device, masks
        self._kernel_block = next(size for size in _KERNEL_BLOCK_SIZES if size * shape.head_size <= _MOST_PER_HEAD)
        self._split = block_size // self._kernel_block
        self.stored_dtype = str(dtype).removeprefix("torch.")
        self._caches: list[Tensor] = []

    @staticmethod
    def lacks(shape: AttentionShape) -> str | None:
        if not shape.is_plain:
            return "a sliding window" if shape.causal else "bidirectional attention"
        if shape.extras or shape.is_shared:
            return shape.extras[0] if shape.extras else "a cache that layers share"
        if shape.head_size % TILE or shape.head_size * min(_KERNEL_BLOCK_SIZES) > _MOST_PER_HEAD:
            return f"a head size of {shape.head_size}"
        if shape.heads > _MOST_HEADS or shape.heads * shape.head_size > _MOST_PER_HEAD:
            return f"{shape.heads} heads of size {shape.head_size}"
        return None

    def allocate(self, blocks: int) -> None:
        self._caches.clear()
        self._caches += (self._empty(blocks).zero_() for _ in range(2))  # an additive mask would not hide a stray NaN

    def copy_blocks(self, sources: Ints, targets: Ints) -> None:
        for cache in self._caches:
            self._copy(cache, sources.tolist(), cache, targets.tolist())

    def start_read(self, blocks: Ints) -> Reading:
        parts = []
        for cache in self._caches:
            gathered = self._empty(len(blocks))
            self._copy(cache, blocks.tolist(), gathered, range(len(blocks)))
            parts.append(gathered.cpu().numpy())  # a plain copy, which undoes the format
        return lambda: np.stack(parts).transpose(1, 3, 0, 2, 4)

    def write(self, blocks: Ints, rows: Rows) -> None:
        by_head = upload_rows(rows, self.dtype, self._device).unflatten(1, (2, self.shape.kv_heads, -1))
        keys, values = (part.contiguous() for part in by_head.unbind(1))
        slots = upload(_slots_of(blocks, self.block_size), self._device)
        self._api._npu_reshape_and_cache(key=keys, value=values, slot_indices=slots, **self._named_caches)

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, step: AscendStep) -> Tensor:
        shape, api, batch = self.shape, self._api, step.batch
        queries, keys, values = (
            tensor.unflatten(1, (-1, shape.head_size)).contiguous() for tensor in (queries, keys, values)
        )
        caches = self._named_caches
        slots = step.entries(shape.group, self.block_size)
        api._npu_reshape_and_cache(key=keys, value=values, slot_indices=slots, **caches)

        output = torch.empty_like(queries)
        heads = {"num_heads": shape.heads, "num_kv_heads": shape.kv_heads, "scale_value": shape.scale}
        paged = {
            "block_table": step.derive(("kernel blocks", shape), self._kernel_blocks),
            "context_lens": step.derive("context lengths", lambda batch: batch.context_lengths),
            **caches,
        }
        if step.once("all decode", lambda: only_decodes(batch)):
            api._npu_paged_attention(query=queries, out=output, **paged, **heads)
            return output.flatten(1)
        # These stay on the host, where the operators read them.
        counts = step.once("query lengths", lambda: torch.from_numpy(np.diff(batch.starts).astype(np.int32)))
        if step.once("all fresh", lambda: not batch.positions[batch.starts[:-1]].any()):
            masked = {"seq_len": counts, "mask": self._masks.tiled, "mask_type": _FLASH_MASK}
            api._npu_flash_attention_v3(query=queries, key=keys, value=values, out=output, **masked, **heads)
        else:
            masked = {"seq_len": counts, "mask": self._masks.additive, "mask_type": _SPLITFUSE_MASK}
            api._npu_paged_attention_splitfuse_v2(query=queries, out=output, **masked, **paged, **heads)
        return output.flatten(1)

    @property
    def _named_caches(self) -> dict[str, Tensor]:
        return dict(zip(("key_cache", "value_cache"), self._caches, strict=True))

    def _empty(self, blocks: int) -> Tensor:
        size = (blocks * self._split, self.shape.kv_heads * self.shape.head_size // TILE, self._kernel_block, TILE)
        empty: Tensor = self._api.empty_with_format(
            size=size, dtype=self.dtype, device=self._device, acl_format=FRACTAL_NZ
        )
        return empty

    def _copy(self, cache: Tensor, sources: Sequence[int], into: Tensor, targets: Sequence[int]) -> None:
        """By slices, because indexing with a tensor would convert the whole cache out of NZ and back."""
        split = self._split
        for source, target in zip(sources, targets, strict=True):
            into[target * split : (target + 1) * split].copy_(cache[source * split : (source + 1) * split])

    def _kernel_blocks(self, batch: Batch) -> Ints:
        tables = batch.block_tables[self.shape.group][:, :, None] * self._split + np.arange(self._split)
        return np.asarray(tables.reshape(len(tables), -1), np.int32)


class ScatteredAttention(PortableAttention):
    """Portable attention but for its cache write, an indexed assignment, which a 310P leaves to its control cores."""

    name = "npu_scatter_nd_update_"

    def __init__(self, shape: AttentionShape, block_size: int, dtype: torch.dtype, npu: Npu, masks: Masks) -> None:
        super().__init__(shape, block_size, npu.device, dtype)
        self._api = npu.api

    def store_kv(self, keys: Tensor, values: Tensor, step: TorchStep) -> None:
        assert isinstance(step, AscendStep)
        entries = step.entries(self.shape.group, self.block_size)[:, None]
        for cache, rows in zip(self.caches, (keys, values), strict=False):
            self._api.npu_scatter_nd_update_(cache.flatten(0, 1), entries, rows.contiguous())

    def put_blocks(self, blocks: Ints, parts: Sequence[Tensor]) -> None:
        entries = upload(_slots_of(blocks, self.block_size), self.device)[:, None]
        for cache, part in zip(self.caches, parts, strict=True):
            self._api.npu_scatter_nd_update_(
                cache.flatten(0, 1), entries, part.unflatten(1, cache.shape[2:]).contiguous()
            )


def _slots_of(blocks: Ints, block_size: int) -> Ints:
    return (blocks[:, None] * block_size + np.arange(block_size)).ravel().astype(np.int32)
