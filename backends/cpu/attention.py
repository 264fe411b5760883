"""One layer's part of the KV cache, and the calls that write to it and attend."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ..batch import Ints
from ..errors import StartupError
from ..kv import Rows
from ..model import AttentionShape
from ..model.stores import Reading
from .cache import CacheMemory
from .library import Library
from .panels import Format, padded
from .program import KernelStep, Matrix, Program

PARTIAL_BYTES = 288 * 2**20  # for `Partial` of attention.c; little of it is ever touched


class KernelAttention:
    def __init__(
        self,
        shape: AttentionShape,
        library: Library,
        memory: CacheMemory,
        cache_format: Format,
        partials: NDArray[np.uint8],
        program: Callable[[], Program],
    ) -> None:
        """`program` gives the one that is being recorded."""
        if shape.head_size > library.max_head_size:
            raise StartupError(f"head_dim is {shape.head_size}; the cpu kernels take up to {library.max_head_size}")
        self._program = program
        self._library = library
        self._format = cache_format
        self._partials = partials
        self._shape = shape
        self._memory = memory
        self._sink_logits = np.array(shape.sink_logits, np.float32) if shape.sink_logits else None
        # Each end is repeated for a block, so that the kernel reads a block's biases in one run.
        ends = ((0, 0), (library.block_size, library.block_size))
        biases = np.pad(np.array(shape.offset_biases, np.float32), ends, "edge") if shape.offset_biases else None
        self._biases = (biases, 0 if biases is None else biases.shape[1])
        features = shape.cached_features // shape.head_size * padded(shape.head_size, library.chunk)
        self.stored_dtype = cache_format.name.lower()
        self.block_bytes = library.block_size * features * np.dtype(self.stored_dtype).itemsize
        self._columns = self._memory.reserve(self.block_bytes)

    def allocate(self, blocks: int) -> None:
        self._pages = self._memory.pages(blocks)[:, self._columns]

    def copy_blocks(self, sources: Ints, targets: Ints) -> None:
        self._pages[targets] = self._pages[sources]

    def start_read(self, blocks: Ints) -> Reading:
        return partial(self._unpack, self._pages[blocks].view(self.stored_dtype))

    def write(self, blocks: Ints, rows: Rows) -> None:
        wide = self._padded_rows(len(blocks))
        wide[..., : self._shape.head_size] = rows.reshape(*wide.shape[:-1], -1)
        pages = np.empty((len(blocks), self.block_bytes), np.uint8)
        for in_pages, in_rows in self._paired(pages.view(self.stored_dtype), wide):
            in_pages[...] = in_rows
        self._pages[blocks] = pages

    def __call__(self, queries: Matrix, keys: Matrix | None, values: Matrix | None, step: KernelStep) -> Matrix:
        shape = self._shape
        program = self._program()
        scoring = (float(shape.scale), float(shape.soft_cap or 0), self._sink_logits, self._biases)
        mask = (shape.window or 2**31, shape.sink_tokens, shape.causal)
        partials = (self._partials, PARTIAL_BYTES)
        out = program.matrix(queries.rows, shape.heads * shape.output_size)
        if keys is not None:
            self.store(keys, values or keys, step)
        program.record("attend", step.struct, queries, self._cache(), scoring, mask, partials, out)
        return out

    def store(self, keys: Matrix, values: Matrix, step: KernelStep) -> None:
        self._program().record("store_kv", step.struct, keys, values, self._cache())

    def _unpack(self, pages: Rows) -> Rows:
        rows = self._padded_rows(len(pages))
        for in_pages, in_rows in self._paired(pages, rows):
            in_rows[...] = in_pages
        return rows[..., : self._shape.head_size]

    def _padded_rows(self, blocks: int) -> Rows:
        """Zeros of `[blocks, tokens, keys and values, heads, padded features]`."""
        shape, library = self._shape, self._library
        heads = (1 if shape.value_size else 2, shape.kv_heads, padded(shape.head_size, library.chunk))
        return np.zeros((blocks, library.block_size, *heads), self.stored_dtype)

    def _paired(self, pages: Rows, rows: Rows) -> Iterator[tuple[Rows, Rows]]:
        """Views of the keys in both, with their axes as in cache.h, and then of any values."""
        blocks, tokens, parts, heads, size = rows.shape
        panel = self._library.panel
        pages = pages.reshape(blocks, heads, parts, -1)
        keys = rows[:, :, 0].reshape(blocks, -1, panel, heads, size).transpose(0, 3, 1, 4, 2)
        yield pages[:, :, 0].reshape(keys.shape), keys
        if parts == 2:
            values = rows[:, :, 1].reshape(blocks, tokens, heads, -1, panel).transpose(0, 2, 3, 1, 4)
            yield pages[:, :, 1].reshape(values.shape), values

    def _cache(self) -> tuple[object, ...]:
        """`Cache` of cache.h."""
        shape = self._shape
        return (
            self._pages,
            self._pages.strides[0],
            shape.kv_heads,
            shape.head_size,
            self._format,
            shape.group,
            shape.value_size,
        )
