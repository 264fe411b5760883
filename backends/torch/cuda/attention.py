"""Paged attention through the Triton kernels: chooses tile sizes, and launches."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...model import AttentionShape
from ...runtime.context_share import ContextShare
from ..attention import PortableAttention
from ..step import TorchStep
from .kernels import attention, rowwise
from .rowwise import TILE_WIDTH, TritonRotary
from .step import KernelStep

_SMALLEST_DOT = 16
_MAX_SPLITS = 32
_PROGRAMS_PER_PROCESSOR = 2
_NO_WINDOW = 2**30


class _Tiling(NamedTuple):
    """How `attend` is compiled for one kind of tile."""

    rows: int
    least_chunks: int
    unmasked_loop: bool
    warps: int
    stages: int


class TritonAttention(PortableAttention):
    """Causal only. `processors` is the number of the GPU's multiprocessors."""

    def __init__(
        self, shape: AttentionShape, block_size: int, device: torch.device, dtype: torch.dtype, processors: int
    ) -> None:
        super().__init__(shape, block_size, device, dtype)
        self._processors = processors
        self._value_width = width = _padded(shape.output_size)
        # Wide heads get smaller tiles, to fit the 99 KiB of shared memory that the smaller GPUs give a program.
        head_bytes = width * dtype.itemsize
        self._chunk_keys = min(max((32768 if shape.value_size else 16384) // head_bytes, _SMALLEST_DOT), 64)
        sharing = shape.heads // shape.kv_heads
        most_rows = sharing if width <= 256 else max(32768 // head_bytes, _SMALLEST_DOT)
        self._group = max(size for size in range(1, most_rows + 1) if sharing % size == 0)
        self._sets = shape.heads // self._group
        rows, warps = _padded(self._group), 4 if width <= 128 else 8
        stages = 2 if head_bytes <= 1024 else 1
        self._short = _Tiling(rows, least_chunks=1, unmasked_loop=False, warps=warps, stages=stages)
        if dtype.itemsize == 2 and width <= 128:
            # With three stages, the block table is read two chunks ahead, and the keys and values one.
            self._long = _Tiling(max(rows, 128), least_chunks=8, unmasked_loop=True, warps=8, stages=3)
        else:
            rows = max(rows, min(32768 // head_bytes, 64))
            # In float32 a second loop takes long to compile, and the products cost far more than the masks.
            self._long = _Tiling(rows, least_chunks=8, unmasked_loop=dtype.itemsize == 2, warps=warps, stages=stages)
        self.tile_sizes = (self._short.rows // self._group, self._long.rows // self._group)  # in tokens

    @cached_property
    def _sink_tokens(self) -> int:
        return int(self.share.count_before(np.int64(self.shape.sink_tokens)))

    @property
    def _own_values(self) -> Tensor | None:
        return None if self.shape.value_size else self.values

    def store_kv(self, keys: Tensor, values: Tensor, step: TorchStep) -> None:
        assert isinstance(step, KernelStep)
        width = self.shape.kv_heads * self.shape.head_size
        entries = self._entries(step)
        rowwise.store_kv[len(keys), math.ceil(width / TILE_WIDTH)](
            self.keys, self._own_values, keys, values, entries, keys.stride(0), values.stride(0), width, TILE_WIDTH
        )

    def rotate_and_store(
        self, rotary: TritonRotary, queries: Tensor, keys: Tensor, values: Tensor, step: TorchStep
    ) -> Tensor:
        """`rotary` and `store_kv` in one launch, on tensors of `[tokens, features]`. Gives the turned queries."""
        assert isinstance(step, KernelStep)
        return rotary.store(queries, keys, values, step, (self.keys, self.values), self._entries(step))

    def attend(self, queries: Tensor, step: TorchStep) -> Tensor:
        assert isinstance(step, KernelStep)
        output = self._new_output(queries)
        short, long = step.tiles(*self.tile_sizes)
        # Few tiles would leave most of the GPU idle, so their contexts are split. The most splits do not depend on
        # their lengths, which a graph could not follow.
        if len(short):
            splits = math.ceil(_PROGRAMS_PER_PROCESSOR * self._processors / (len(short) * self._sets))
            self._launch(output, queries, step, short, self._short, splits)
        if len(long):
            splits = self._processors // (len(long) * self._sets)
            self._launch(output, queries, step, long, self._long, splits)
        return output

    def _entries(self, step: KernelStep) -> Tensor:
        return step.entries[self.shape.group]

    def _new_output(self, queries: Tensor) -> Tensor:
        return queries.new_empty(*queries.shape[:2], self.shape.output_size)

    def _launch(
        self, output: Tensor, queries: Tensor, step: KernelStep, tiles: Tensor, tiling: _Tiling, splits: int
    ) -> None:
        shape, tables, rows = self.shape, step.tables[self.shape.group], tiling.rows
        splits = min(max(splits, 1), _MAX_SPLITS)
        count = len(tiles) * self._sets * rows * splits if splits > 1 else 1
        parts = output.new_empty(count * self._value_width, dtype=torch.float32)
        part_weights = output.new_empty(count, dtype=torch.float32)
        part_counts = tiles.new_empty(len(tiles))
        sizes = {
            "sets": self._sets,
            "group": self._group,
            "value_size": shape.output_size,
            "value_width": self._value_width,
            "output_size": output.shape[2],
            "tile_rows": rows,
        }
        attention.attend[len(tiles), self._sets, splits](
            output,
            parts,
            part_weights,
            part_counts,
            queries,
            self.keys,
            self._own_values,
            self.sink_logits,
            step.positions,
            tiles,
            tables,
            query_stride=queries.stride(0),
            table_stride=tables.stride(0),
            scale=shape.scale * math.log2(math.e),
            soft_cap=shape.soft_cap and shape.soft_cap * math.log2(math.e),
            window=shape.window or _NO_WINDOW,
            sink_tokens=self._sink_tokens,
            splits=splits,
            **self.share._asdict(),
            kv_heads=shape.kv_heads,
            lead_size=shape.head_size - shape.output_size,
            lead_width=_padded(shape.head_size - shape.output_size),
            block_size=self.block_size,
            chunk_keys=self._chunk_keys,
            least_chunks=tiling.least_chunks,
            unmasked_loop=tiling.unmasked_loop,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            **sizes,
        )
        if splits > 1:
            attention.merge[len(tiles), self._sets, rows - rows % self._group](
                output, parts, part_weights, part_counts, tiles, splits, max_splits=_MAX_SPLITS, **sizes
            )


class TritonPartial(TritonAttention):
    """The `PartialAttention` of the same kernels. It reads nothing from the host, so a graph can hold it."""

    takes_new_keys_whole = False

    def __init__(
        self,
        shape: AttentionShape,
        share: ContextShare,
        block_size: int,
        device: torch.device,
        dtype: torch.dtype,
        processors: int,
    ) -> None:
        super().__init__(shape, block_size, device, dtype, processors)
        self.share = share

    def __call__(self, queries: Tensor, keys: Tensor | None, values: Tensor | None, step: TorchStep) -> Tensor:
        return super().__call__(queries, keys, values, step).view(len(queries), self.shape.heads, -1)

    def _entries(self, step: KernelStep) -> Tensor:
        """Other ranks' tokens get a negative entry, as padding has, and so are not written."""
        share, entries = self.share, step.entries[self.shape.group]
        return step.once(
            ("held entries", self.shape.group, share),
            lambda: torch.where((entries >= 0) & share.holds(entries), share.count_before(entries), -1),
        )

    def _new_output(self, queries: Tensor) -> Tensor:
        return queries.new_empty(len(queries), self.shape.heads, self.shape.output_size + 1, dtype=torch.float32)


def _padded(size: int) -> int:
    """To a power of two that a product takes."""
    return max(1 << (size - 1).bit_length(), _SMALLEST_DOT)
