"""ggml's tensor types. A row is a series of blocks, each with the codes and the scales of 32 or 256 weights."""

from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ..quantized import E2M1, Quantized, Runs, Scales, Weight, integers, unpack_bits
from ..quantized.form import Bytes, Floats

Blocks = NDArray[np.void]  # [rows, blocks in a row], with a field for each part of a block

_IQ4: Floats = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32)
_WORDS_AT_ONCE = 2**16  # so that the temporaries stay in the processor's cache


class TensorType(NamedTuple):
    name: str
    block: np.dtype[Any]
    length: int = 1  # the weights in a block
    decoder: Callable[[Blocks], Quantized] | None = None  # None for plain numbers

    def decode(self, blocks: NDArray[Any]) -> Weight | Quantized:
        return self.decoder(blocks) if self.decoder else blocks


def _rows(field: NDArray[Any]) -> NDArray[Any]:
    """A field of every block, as a contiguous `[rows, values]`."""
    return np.ascontiguousarray(field).reshape(len(field), -1)


def _in_order(field: Bytes, bits: int, run: int) -> Bytes:
    """Values in the order of `pack_bits`, from ggml's: `run` bytes give their lowest `bits`, then their next, and on.

    The values for one new byte lie in neighbouring bytes. A product gathers them in the top byte of that word.
    """
    per_byte = 8 // bits
    word = np.dtype(f"<u{per_byte}")
    mask = word.type(sum((2**bits - 1) << 8 * place for place in range(per_byte)))
    gather = word.type(sum(1 << 8 * (per_byte - 1 - place) + bits * place for place in range(per_byte)))
    words = _rows(field).view(word).reshape(-1, run // per_byte)
    stretch = np.dtype(f"V{words.shape[1]}")  # NumPy copies one of these far faster than its few bytes
    ordered = np.empty((len(words), per_byte), stretch)
    step = _WORDS_AT_ONCE // words.shape[1]
    for first in range(0, len(words), step):
        for place in range(per_byte):
            values = words[first : first + step] >> word.type(bits * place)
            values &= mask
            values *= gather
            values >>= word.type(8 * (per_byte - 1))
            ordered[first : first + step, place] = values.astype(np.uint8).view(stretch)[:, 0]
    return ordered.view(np.uint8).reshape(len(field), -1)


def _spread(field: Bytes, bits: int, run: int) -> Bytes:
    """As `_in_order`, but with a byte for each value."""
    return unpack_bits(_in_order(field, bits, run), bits)


def _quantized(codes: Bytes, table: Floats, scales: Scales, **others: Any) -> Quantized:
    inputs = scales.fine.values.shape[1] * scales.fine.length
    return Quantized(inputs=inputs, table=table, codes=codes, scales=scales, **others)


def _two_levels(fine: NDArray[Any], length: int, coarse: NDArray[Any]) -> Scales:
    return Scales(Runs(_rows(fine), length), Runs(_rows(coarse), 256))


def _of_32(table: Floats) -> Callable[[Blocks], Quantized]:
    """The decoder of a type with one scale for its 32 weights, and perhaps an offset and fifth bits."""

    def decode(blocks: Blocks) -> Quantized:
        fields = blocks.dtype.names or ()
        return _quantized(
            _rows(blocks["codes"]) if len(table) == 256 else _in_order(blocks["codes"], 4, 16),
            table,
            Scales(Runs(_rows(blocks["scale"]), 32)),
            high_bits=_rows(blocks["high"]) if "high" in fields else None,
            offsets=Scales(Runs(_rows(blocks["offset"]), 32)) if "offset" in fields else None,
        )

    return decode


def _q2_k(blocks: Blocks) -> Quantized:
    scales = _two_levels(blocks["groups"] & 15, 16, blocks["scale"])
    offsets = _two_levels(blocks["groups"] >> 4, 16, -blocks["minimum"])
    return Quantized.from_codes(_spread(blocks["codes"], 2, 32), integers(4), scales, offsets=offsets)


def _q3_k(blocks: Blocks) -> Quantized:
    codes = _spread(blocks["codes"], 2, 32)
    codes |= _spread(blocks["high"], 1, 32) << 2
    groups = _spread(blocks["groups"], 4, 8) | _spread(blocks["groups_high"], 2, 4) << 4
    return Quantized.from_codes(codes, integers(4, 4), _two_levels(groups.view(np.int8) - 32, 16, blocks["scale"]))


def _q4_k_or_q5_k(blocks: Blocks) -> Quantized:
    # Eight scales and eight minimums of six bits. The first four of each have a byte, and lend its top two bits to
    # the last four, whose other bits share the remaining bytes. Each word here is four such bytes.
    scales, minimums, shared = (_rows(blocks["groups"][..., word]) for word in range(3))

    def groups(own: NDArray[np.uint32], low: NDArray[np.uint32]) -> Bytes:
        return np.stack([own & 0x3F3F3F3F, low & 0x0F0F0F0F | own >> 2 & 0x30303030], axis=-1).view(np.uint8)

    has_fifth_bits = "high" in (blocks.dtype.names or ())
    return _quantized(
        _in_order(blocks["codes"], 4, 32),
        integers(5 if has_fifth_bits else 4),
        _two_levels(groups(scales, shared), 32, blocks["scale"]),
        high_bits=_in_order(blocks["high"], 1, 32) if has_fifth_bits else None,
        offsets=_two_levels(groups(minimums, shared >> 4), 32, -blocks["minimum"]),
    )


def _q6_k(blocks: Blocks) -> Quantized:
    scales = _two_levels(blocks["groups"].view(np.int8), 16, blocks["scale"])
    high_bits = _in_order(blocks["high"], 2, 32)
    return _quantized(_in_order(blocks["codes"], 4, 64), integers(6, 32), scales, high_bits=high_bits)


def _iq4_xs(blocks: Blocks) -> Quantized:
    groups = unpack_bits(blocks["groups"], 4) | unpack_bits(blocks["groups_high"], 2) << 4
    scales = _two_levels(groups.view(np.int8) - 32, 32, blocks["scale"])
    return _quantized(_in_order(blocks["codes"], 4, 16), _IQ4, scales)


def _block(**fields: Any) -> np.dtype[np.void]:
    """A block's fields in order. Each is a dtype, or a number of bytes."""
    return np.dtype([(name, (np.uint8, (kind,)) if isinstance(kind, int) else kind) for name, kind in fields.items()])


_HALF = "<f2"
_K_SCALES = {"scale": _HALF, "minimum": _HALF, "groups": ("<u4", (3,))}

# By ggml's number for the type.
TYPES = {
    0: TensorType("F32", np.dtype(np.float32)),
    1: TensorType("F16", np.dtype(np.float16)),
    30: TensorType("BF16", np.dtype(ml_dtypes.bfloat16)),
    2: TensorType("Q4_0", _block(scale=_HALF, codes=16), 32, _of_32(integers(4, 8))),
    3: TensorType("Q4_1", _block(scale=_HALF, offset=_HALF, codes=16), 32, _of_32(integers(4))),
    6: TensorType("Q5_0", _block(scale=_HALF, high=4, codes=16), 32, _of_32(integers(5, 16))),
    7: TensorType("Q5_1", _block(scale=_HALF, offset=_HALF, high=4, codes=16), 32, _of_32(integers(5))),
    8: TensorType("Q8_0", _block(scale=_HALF, codes=32), 32, _of_32(integers(8, None))),
    10: TensorType("Q2_K", _block(groups=16, codes=64, scale=_HALF, minimum=_HALF), 256, _q2_k),
    11: TensorType("Q3_K", _block(high=32, codes=64, groups=8, groups_high=4, scale=_HALF), 256, _q3_k),
    12: TensorType("Q4_K", _block(**_K_SCALES, codes=128), 256, _q4_k_or_q5_k),
    13: TensorType("Q5_K", _block(**_K_SCALES, high=32, codes=128), 256, _q4_k_or_q5_k),
    14: TensorType("Q6_K", _block(codes=128, high=64, groups=16, scale=_HALF), 256, _q6_k),
    20: TensorType("IQ4_NL", _block(scale=_HALF, codes=16), 32, _of_32(_IQ4)),
    23: TensorType("IQ4_XS", _block(scale=_HALF, groups_high=2, groups=4, codes=128), 256, _iq4_xs),
    39: TensorType("MXFP4", _block(scale=ml_dtypes.float8_e8m0fnu, codes=16), 32, _of_32(E2M1)),
}
# Those that models are published in, and that are refused. Most code several weights at once, from a codebook.
OTHER_TYPES = {
    16: "IQ2_XXS",
    17: "IQ2_XS",
    18: "IQ3_XXS",
    19: "IQ1_S",
    21: "IQ3_S",
    22: "IQ2_S",
    29: "IQ1_M",
    34: "TQ1_0",
    35: "TQ2_0",
    40: "NVFP4",
    41: "Q1_0",
    42: "Q2_0",
    43: "F8_E4M3",
}
