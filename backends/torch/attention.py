"""Paged attention from stock operators: gather a few padded groups, and attend to each densely."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..batch import Ints
from ..kv import Rows
from ..model import AttentionShape
from ..model.stores import Reading
from ..runtime.context_share import WHOLE
from ..runtime.padding import plan_padded
from .arrays import new_cache, start_download_rows, upload, upload_rows
from .step import TorchStep

NO_KEYS = -1e30  # the score of a key that is not seen; finite, so that a query which sees none gives no NaN
_FP8_LARGEST = 448


class PortableAttention:
    """Keys and values are each `[blocks, block_size, kv_heads, head_size]`. A fused `attend` may replace this one."""

    share = WHOLE

    def __init__(self, shape: AttentionShape, block_size: int, device: torch.device, dtype: torch.dtype) -> None:
        self.shape = shape
        self.block_size = block_size
        self.device = device
        self.dtype = dtype
        self._stored = torch.uint8 if shape.fp8_cache else dtype  # as bytes, since few operators take 8-bit floats
        self.stored_dtype = "float8_e4m3fn" if shape.fp8_cache else str(dtype).removeprefix("torch.")
        self.block_bytes = block_size * shape.cached_features * self._stored.itemsize
        self.sink_logits = sink_logits_of(shape, device)
        self._planned = replace(shape, sink_logits=())  # so that layers share a plan

    @property
    def caches(self) -> tuple[Tensor, ...]:
        """The tensors that are stored: only the keys, where the values are a view of them."""
        return (self.keys,) if self.shape.value_size else (self.keys, self.values)

    def allocate(self, blocks: int) -> None:
        size = (blocks, self.block_size, self.shape.kv_heads, self.shape.head_size)
        self.keys = self.values = torch.empty(0)
        self.keys = new_cache(size, self._stored, self.device)
        part = self.shape.value_size
        self.values = self.keys[..., -part:] if part else new_cache(size, self._stored, self.device)

    def encode(self, tensor: Tensor) -> Tensor:
        """As the cache stores it."""
        if not self.shape.fp8_cache:
            return tensor
        return tensor.clamp(-_FP8_LARGEST, _FP8_LARGEST).to(torch.float8_e4m3fn).view(torch.uint8)

    def decode(self, stored: Tensor) -> Tensor:
        return stored.view(torch.float8_e4m3fn).to(self.dtype) if self.shape.fp8_cache else stored

    def copy_blocks(self, sources: Ints, targets: Ints) -> None:
        from_blocks, to_blocks = upload(np.stack([sources, targets]).astype(np.int64), self.device)
        for cache in self.caches:
            cache[to_blocks] = cache[from_blocks]

    def start_read(self, blocks: Ints) -> Reading:
        index = upload(blocks.astype(np.int64), self.device)
        parts = [cache.index_select(0, index).flatten(2) for cache in self.caches]
        return start_download_rows(torch.cat(parts, 2), self.device, self.stored_dtype)

    def write(self, blocks: Ints, rows: Rows) -> None:
        widths = [cache.shape[2:].numel() for cache in self.caches]
        self.put_blocks(blocks, upload_rows(rows, self._stored, self.device).split(widths, 1))

    def put_blocks(self, blocks: Ints, parts: Sequence[Tensor]) -> None:
        """Takes `[tokens, features]` for each of the `caches`."""
        index = upload(blocks.astype(np.int64), self.device)
        for cache, part in zip(self.caches, parts, strict=True):
            cache[index] = part.reshape(-1, *cache.shape[1:])

    def __call__(self, queries: Tensor, keys: Tensor | None, values: Tensor | None, step: TorchStep) -> Tensor:
        heads = (-1, self.shape.head_size)
        if keys is not None:
            values = keys if values is None or self.shape.value_size else values
            self.store_kv(keys.unflatten(1, heads), values.unflatten(1, heads), step)
        return self.attend_as_asked(queries.unflatten(1, heads), step).flatten(1)

    def attend_as_asked(self, queries: Tensor, step: TorchStep) -> Tensor:
        """No fused `attend` lets an image's tokens see each other, so such a step takes the portable one."""
        return PortableAttention.attend(self, queries, step) if step.sees_ahead else self.attend(queries, step)

    def store_kv(self, keys: Tensor, values: Tensor, step: TorchStep) -> None:
        """Writes keys and values to the cache. Here and in `attend`, tensors are `[tokens, heads, head_size]`."""
        group = self.shape.group
        entries = step.once(
            ("entries", group), lambda: step.upload(step.batch.cache_entries(group, self.block_size).astype(np.int64))
        )
        for cache, fresh in zip(self.caches, (keys, values), strict=False):
            cache.flatten(0, 1)[entries] = self.encode(fresh)

    def attend(self, queries: Tensor, step: TorchStep) -> Tensor:
        groups, order = step.once(("padded", self._planned, self.share), lambda: self._plan(step))
        return torch.cat([self._attend_group(queries, *group) for group in groups])[order]

    def _attend_group(self, queries: Tensor, rows: Tensor, entries: Tensor, visible: Tensor) -> Tensor:
        shape = self.shape
        # A KV head's query heads count as further queries, so keys and values need no repeating.
        folded = queries[rows].unflatten(2, (shape.kv_heads, -1)).permute(0, 2, 3, 1, 4)
        context = [self.decode(cache.flatten(0, 1)[entries]).transpose(1, 2) for cache in self.caches]
        keys, values = context[0], context[-1][..., -shape.output_size :]
        is_whole = rows.shape[1] == 1 or shape.offset_biases
        mask = visible if is_whole else visible.repeat(1, 1, folded.shape[2], 1)
        mixed = self.attend_densely(folded.flatten(2, 3), keys, values, mask)
        return mixed.reshape(*folded.shape[:-1], -1).permute(0, 3, 1, 2, 4).reshape(-1, shape.heads, mixed.shape[-1])

    def attend_densely(self, queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor) -> Tensor:
        """Tensors are `[pieces, kv_heads, rows, head_size]`."""
        shape = self.shape
        if not (shape.soft_cap or shape.sink_logits):
            return functional.scaled_dot_product_attention(queries, keys, values, visible, scale=shape.scale)
        scores = self.scores(queries, keys, visible)
        if self.sink_logits is None:
            weights = scores.softmax(-1)
        else:
            by_head = scores.view(len(scores), shape.heads, -1, scores.shape[-1])
            sinks = self.sink_logits[:, None, None].expand(*by_head.shape[:-1], 1)
            weights = torch.cat([by_head, sinks], dim=-1).softmax(-1)[..., :-1].reshape(scores.shape)
        return weights.to(values.dtype) @ values

    def scores(self, queries: Tensor, keys: Tensor, visible: Tensor) -> Tensor:
        """In float32, for what torch's fused attention cannot do."""
        scores = queries.float() * self.shape.scale @ keys.float().mT
        if cap := self.shape.soft_cap:
            scores = scores.div_(cap).tanh_().mul_(cap)
        return scores.masked_fill_(~visible, NO_KEYS)

    def _plan(self, step: TorchStep) -> tuple[list[tuple[Tensor, Tensor, Tensor]], Tensor]:
        plan = plan_padded(step.batch, self.shape, self.block_size, self.share)
        groups, ahead = [], step.batch.last_seen
        for group in plan.groups:
            rows, query_positions, entries, key_positions, real_keys = map(step.upload, group)
            last_seen = step.upload(ahead[self.shape.group][group.query_rows, None]) if len(ahead) else None
            visible = (
                self.shape.sees(query_positions[:, :, None], key_positions[:, None], last_seen) & real_keys[:, None]
            )
            mask = visible[:, None]
            if self.shape.offset_biases:
                mask = self._biased(mask, self.shape.bias_columns(query_positions[:, :, None], key_positions[:, None]))
            groups.append((rows, entries, mask))
        return groups, step.upload(plan.order)

    def _biased(self, visible: Tensor, columns: Tensor) -> Tensor:
        """A mask that is added to the scores, `[pieces, kv_heads, rows, keys]`."""
        table = upload(np.array(self.shape.offset_biases, np.float32), self.device).to(self.dtype)
        biases = table[:, columns].transpose(0, 1).masked_fill(~visible, -torch.inf)
        return biases.reshape(len(biases), self.shape.kv_heads, -1, biases.shape[-1])


def sink_logits_of(shape: AttentionShape, device: torch.device) -> Tensor | None:
    return upload(np.array(shape.sink_logits, np.float32), device) if shape.sink_logits else None
