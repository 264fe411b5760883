"""Paged attention from stock operators: gather a few padded groups, and attend to each densely."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..batch import Ints
from ..model import AttentionShape
from ..runtime.context_share import WHOLE
from ..runtime.padding import plan_padded
from .arrays import upload
from .step import TorchStep


class PortableAttention:
    """Keys and values are each `[blocks, block_size, kv_heads, head_size]`. A fused `attend` may replace this one."""

    share = WHOLE

    def __init__(self, shape: AttentionShape, block_size: int, device: torch.device, dtype: torch.dtype) -> None:
        self.shape = shape
        self.block_size = block_size
        self.device = device
        self.dtype = dtype
        self.block_bytes = 2 * block_size * shape.kv_heads * shape.head_size * dtype.itemsize

    def allocate(self, blocks: int) -> None:
        size = (blocks, self.block_size, self.shape.kv_heads, self.shape.head_size)
        self.keys = self.values = torch.empty(0)
        # On the host, pages that are never written take no memory, and nothing reads an entry before it is written.
        make = torch.empty if self.device.type == "cpu" else torch.zeros
        self.keys, self.values = (make(size, dtype=self.dtype, device=self.device) for _ in range(2))

    def copy_blocks(self, sources: Ints, targets: Ints) -> None:
        from_blocks, to_blocks = upload(np.stack([sources, targets]).astype(np.int64), self.device)
        for cache in (self.keys, self.values):
            cache[to_blocks] = cache[from_blocks]

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, step: TorchStep) -> Tensor:
        queries, keys, values = (tensor.unflatten(1, (-1, self.shape.head_size)) for tensor in (queries, keys, values))
        self.store_kv(keys, values, step)
        return self.attend(queries, step).flatten(1)

    def store_kv(self, keys: Tensor, values: Tensor, step: TorchStep) -> None:
        """Writes keys and values to the cache. Here and in `attend`, tensors are `[tokens, heads, head_size]`."""
        group = self.shape.group
        entries = step.once(
            ("entries", group), lambda: step.upload(step.batch.cache_entries(group, self.block_size).astype(np.int64))
        )
        self.keys.flatten(0, 1)[entries] = keys
        self.values.flatten(0, 1)[entries] = values

    def attend(self, queries: Tensor, step: TorchStep) -> Tensor:
        groups, order = step.once(("padded", self.shape, self.share), lambda: self._plan(step))
        return torch.cat([self._attend_group(queries, *group) for group in groups])[order]

    def _attend_group(self, queries: Tensor, rows: Tensor, entries: Tensor, visible: Tensor) -> Tensor:
        shape = self.shape
        # A KV head's query heads count as further queries, so keys and values need no repeating.
        folded = queries[rows].unflatten(2, (shape.kv_heads, -1)).permute(0, 2, 3, 1, 4)
        keys, values = (cache.flatten(0, 1)[entries].transpose(1, 2) for cache in (self.keys, self.values))
        mask = visible if rows.shape[1] == 1 else visible.repeat(1, 1, folded.shape[2], 1)
        mixed = self.attend_densely(folded.flatten(2, 3), keys, values, mask)
        return mixed.reshape(*folded.shape[:-1], -1).permute(0, 3, 1, 2, 4).reshape(-1, shape.heads, mixed.shape[-1])

    def attend_densely(self, queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor) -> Tensor:
        """Tensors are `[pieces, kv_heads, rows, head_size]`."""
        return functional.scaled_dot_product_attention(queries, keys, values, visible, scale=self.shape.scale)

    def _plan(self, step: TorchStep) -> tuple[list[tuple[Tensor, Tensor, Tensor]], Tensor]:
        plan = plan_padded(step.batch, self.shape, self.block_size, self.share)
        groups = []
        for group in plan.groups:
            rows, query_positions, entries, key_positions, real_keys = map(step.upload, group)
            visible = self.shape.sees(query_positions[:, :, None], key_positions[:, None]) & real_keys[:, None]
            groups.append((rows, entries, visible[:, None]))
        return groups, step.upload(plan.order)
