"""Packing reads weights where they lie: in pieces, at any alignment, and in ggml's blocks."""

import ctypes
import mmap

import ml_dtypes
import numpy as np
import pytest

from slotserve.backends.checkpoint.gguf.blocks import TYPES
from slotserve.backends.checkpoint.quantized import chain, join
from slotserve.backends.cpu.codes import CodesPacker
from slotserve.backends.cpu.library import Library
from slotserve.backends.cpu.panels import Format, Packer

from .test_codes import apply, every_level, kernel_ops, random_matrix

FLOATS = [ml_dtypes.bfloat16, np.float16, np.float32]


def at_the_end_of_memory(array):
    """A copy that a page which cannot be read follows, as at the end of a mapped file."""
    size = array.nbytes + -array.nbytes % mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + size), mmap.PAGESIZE, 0) == 0
    copy = memory[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    copy[:] = array
    return copy


def contents(packed):
    if isinstance(packed, tuple):
        return [contents(field) for field in packed]
    return packed.tobytes() if isinstance(packed, np.ndarray) else packed


@every_level
@pytest.mark.parametrize("kind", [kind for kind in TYPES.values() if kind.decoder], ids=lambda kind: kind.name)
def test_ggml_blocks_pack_as_their_codes_do_in_order(level, kind):
    library, rng = Library(level, 2), np.random.default_rng(0)
    packer = CodesPacker(library, Packer(library, None))
    for rows, count in [(2 * library.panel, 3), (library.panel + 5, 1)]:
        blocks = at_the_end_of_memory(rng.integers(0, 256, (rows, count * kind.block.itemsize), np.uint8))
        matrix = kind.decode(blocks.view(kind.block))
        pieces = matrix.rows(slice(library.panel)), matrix.rows(slice(library.panel, None))
        assert contents(packer.pack(*pieces)) == contents(packer.pack(matrix.detached()))


@every_level
@pytest.mark.parametrize("dtype", FLOATS)
def test_floats_reach_their_places_from_any_stride(level, dtype):
    ops, rng = kernel_ops(level), np.random.default_rng(0)
    for outputs, inputs in [(64, 128), (37, 71), (1, 1)]:
        stored = at_the_end_of_memory(rng.standard_normal((outputs, inputs + 3)).astype(dtype))
        for weight in (stored, stored[:, 3:], stored[::-1, ::2]):
            read_back = apply(ops, ops.linear(weight), np.eye(weight.shape[1], dtype=np.float32))
            np.testing.assert_array_equal(read_back.T, weight.astype(np.float32))


@every_level
@pytest.mark.parametrize("mode", [Format.INT8, Format.BFLOAT16_PAIRS, "int4"])
def test_rounding_depends_on_neither_the_stored_dtype_nor_the_pieces(level, mode):
    library = Library(level, 2)
    weight = np.random.default_rng(0).integers(-128, 128, (2 * library.panel + 3, 77)).astype(np.float32) / 64
    packer = Packer(library, None, None if mode == "int4" else mode)
    pack = CodesPacker(library, packer).quantize_int4 if mode == "int4" else packer.pack
    for dtype in FLOATS:
        pieces = np.split(at_the_end_of_memory(weight.astype(dtype)), [library.panel])
        assert contents(pack(*pieces)) == contents(pack(weight))


@pytest.mark.parametrize("sizes", [(32, 64, 7), (5, 32, 9)])
def test_parts_give_what_the_joined_matrix_does(sizes):
    ops, rng = kernel_ops("portable"), np.random.default_rng(0)
    rows = rng.standard_normal((3, 256), np.float32)
    mixed = [rng.standard_normal((size, 256)).astype(dtype) for size, dtype in zip(sizes, FLOATS, strict=True)]
    quantized = [[random_matrix(kind, size, 256, size) for size in sizes] for kind in ("Q4_K", "AWQ", "NVFP4")]
    for pieces in (mixed, [piece.astype(np.float16) for piece in mixed], *quantized):
        apart, joined = (apply(ops, ops.quantized_linear(how(pieces)), rows) for how in (chain, join))
        np.testing.assert_array_equal(apart, joined)
