"""One layer's part of the KV cache, and the calls that write to it and attend."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from ..batch import Ints
from ..errors import StartupError
from ..model import AttentionShape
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
        self.block_bytes = library.block_size * features * (2 if cache_format is Format.FLOAT16 else 4)
        self._columns = self._memory.reserve(self.block_bytes)

    def allocate(self, blocks: int) -> None:
        self._pages = self._memory.pages(blocks)[:, self._columns]

    def copy_blocks(self, sources: Ints, targets: Ints) -> None:
        self._pages[targets] = self._pages[sources]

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
