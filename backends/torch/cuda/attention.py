"""Paged attention through the Triton kernels: chooses tile sizes, and launches."""

import math

import torch
from torch import Tensor

from ...model import AttentionShape
from ..attention import PortableAttention
from ..step import TorchStep
from .kernels import attention, rowwise
from .step import KernelStep

TILE_WIDTH = 1024  # features that one program of a row-wise kernel takes

_SMALLEST_DOT = 16
_MAX_SPLITS = 32
_PROGRAMS_PER_PROCESSOR = 2
_NO_WINDOW = 2**30


class TritonAttention(PortableAttention):
    """Causal only. `processors` is the number of the GPU's multiprocessors."""

    def __init__(
        self, shape: AttentionShape, block_size: int, device: torch.device, dtype: torch.dtype, processors: int
    ) -> None:
        super().__init__(shape, block_size, device, dtype)
        self._processors = processors
        self._group = shape.heads // shape.kv_heads
        self._head_width = max(_power_of_two(shape.head_size), _SMALLEST_DOT)
        # Wide heads get smaller tiles, to fit the 99 KiB of shared memory that the smaller GPUs give a program.
        head_bytes = self._head_width * dtype.itemsize
        self._chunk_keys = min(max(16384 // head_bytes, _SMALLEST_DOT), 64)
        self._short_rows = max(_power_of_two(self._group), _SMALLEST_DOT)
        self._long_rows = max(self._short_rows, 64 if head_bytes <= 512 else 32)

    def store_kv(self, keys: Tensor, values: Tensor, step: TorchStep) -> None:
        assert isinstance(step, KernelStep)
        width = self.shape.kv_heads * self.shape.head_size
        entries = step.entries[self.shape.group]
        rowwise.store_kv[len(keys), math.ceil(width / TILE_WIDTH)](
            self.keys, self.values, keys, values, entries, keys.stride(0), values.stride(0), width, TILE_WIDTH
        )

    def attend(self, queries: Tensor, step: TorchStep) -> Tensor:
        assert isinstance(step, KernelStep)
        output = queries.new_empty(queries.shape)
        short, long = step.tiles(self._short_rows // self._group, self._long_rows // self._group)
        if len(short):
            # Few sequences would leave most of the GPU idle, so their contexts are split. The count does not depend
            # on their lengths, which a graph could not follow.
            wanted = math.ceil(_PROGRAMS_PER_PROCESSOR * self._processors / (len(short) * self.shape.kv_heads))
            self._launch(output, queries, step, short, self._short_rows, splits=min(wanted, _MAX_SPLITS))
        if len(long):
            self._launch(output, queries, step, long, self._long_rows, splits=1)
        return output

    def _launch(self, output: Tensor, queries: Tensor, step: KernelStep, tiles: Tensor, rows: int, splits: int) -> None:
        shape, tables = self.shape, step.tables[self.shape.group]
        count = len(tiles) * shape.kv_heads * rows * splits if splits > 1 else 1
        parts = output.new_empty(count * self._head_width, dtype=torch.float32)
        part_weights = output.new_empty(count, dtype=torch.float32)
        sizes = {
            "kv_heads": shape.kv_heads,
            "group": self._group,
            "head_size": shape.head_size,
            "head_width": self._head_width,
            "tile_rows": rows,
        }
        attention.attend[len(tiles), shape.kv_heads, splits](
            output,
            parts,
            part_weights,
            queries,
            self.keys,
            self.values,
            step.positions,
            tiles,
            tables,
            query_stride=queries.stride(0),
            table_stride=tables.stride(0),
            scale=shape.scale * math.log2(math.e),
            window=shape.window or _NO_WINDOW,
            sink_tokens=shape.sink_tokens,
            splits=splits,
            block_size=self.block_size,
            chunk_keys=self._chunk_keys,
            num_warps=4 if self._head_width <= 128 else 8,
            num_stages=2,
            **sizes,
        )
        if splits > 1:
            attention.merge[len(tiles), shape.kv_heads, rows - rows % self._group](
                output, parts, part_weights, tiles, splits, max_splits=_MAX_SPLITS, **sizes
            )


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
