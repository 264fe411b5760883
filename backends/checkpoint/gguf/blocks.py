"""ggml's tensor types. A row is a series of blocks, each with the codes and the scales of 32 or 256 weights."""

from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ..quantized import E2M1, IQ4, Quantized, Runs, Scales, Weight, integers, unpack_bits
from ..quantized.form import Bytes, Floats, deinterleave

Blocks = NDArray[np.void]  # [rows, blocks in a row], with a field for each part of a block


class TensorType(NamedTuple):
    name: str
    block: np.dtype[Any]
    length: int = 1  # the weights in a block
    decoder: Callable[[Blocks], Quantized] | None = None  # None for plain numbers

    def decode(self, blocks: NDArray[Any]) -> Weight | Quantized:
        return self.decoder(blocks) if self.decoder else blocks


def _rows(field: NDArray[Any]) -> NDArray[Any]:
    """A field of every block, as `[rows, values]`."""
    return field.reshape(len(field), -1)


def _spread(field: Bytes, bits: int, run: int) -> Bytes:
    """As `deinterleave`, but with a byte for each value."""
    return unpack_bits(deinterleave(field, bits, run), bits)


def _quantized(blocks: Blocks, runs: tuple[int, int], table: Floats, scales: Scales, **others: Any) -> Quantized:
    """The codes stay in their blocks, and `runs` is their `interleaving`."""
    return Quantized(
        inputs=scales.fine.values.shape[1] * scales.fine.length,
        table=table,
        codes=blocks["codes"],
        high_bits=blocks["high"] if _has(blocks, "high") else None,
        interleaving=runs,
        scales=scales,
        **others,
    )


def _has(blocks: Blocks, field: str) -> bool:
    return field in (blocks.dtype.names or ())


def _two_levels(fine: NDArray[Any], length: int, coarse: NDArray[Any]) -> Scales:
    return Scales(Runs(_rows(fine), length), Runs(coarse, 256))


def _of_32(table: Floats) -> Callable[[Blocks], Quantized]:
    """The decoder of a type with one scale for its 32 weights, and perhaps an offset and fifth bits."""

    def decode(blocks: Blocks) -> Quantized:
        offsets = Scales(Runs(blocks["offset"], 32)) if _has(blocks, "offset") else None
        runs = (0 if len(table) == 256 else 16, 0)
        return _quantized(blocks, runs, table, Scales(Runs(blocks["scale"], 32)), offsets=offsets)

    return decode


def _in_nibbles(blocks: Blocks) -> Blocks:
    """The two low bits of each code, and any third, as the four that Q4_K's `codes` give it."""
    ones = np.uint64(0x0101010101010101)
    low = [blocks["codes"][..., start : start + 32].copy().view(np.uint64) for start in (0, 32)]
    high = blocks["high"].copy().view(np.uint64) if _has(blocks, "high") else None

    def run(index: int) -> NDArray[np.uint64]:
        """The codes of 32 weights, a byte for each."""
        codes = low[index // 4] >> np.uint64(index % 4 * 2) & ones * np.uint64(3)
        return codes if high is None else codes | (high >> np.uint64(index) & ones) << np.uint64(2)

    pairs = [(run(index) | run(index + 1) << np.uint64(4)).view("V32") for index in range(0, 8, 2)]
    return np.concatenate(pairs, axis=-1).view(_block(codes=128))[..., 0]


def _q2_k(blocks: Blocks) -> Quantized:
    scales = _two_levels(blocks["groups"] & 15, 16, blocks["scale"])
    offsets = _two_levels(blocks["groups"] >> 4, 16, -blocks["minimum"])
    return _quantized(_in_nibbles(blocks), (32, 0), integers(4), scales, offsets=offsets)


def _q3_k(blocks: Blocks) -> Quantized:
    groups = _spread(blocks["groups"], 4, 8) | _spread(blocks["groups_high"], 2, 4) << 4
    return _quantized(
        _in_nibbles(blocks), (32, 0), integers(4, 4), _two_levels(groups.view(np.int8) - 32, 16, blocks["scale"])
    )


def _q4_k_or_q5_k(blocks: Blocks) -> Quantized:
    # Eight scales and eight minimums of six bits. The first four of each have a byte, and lend its top two bits to
    # the last four, whose other bits share the remaining bytes. Each word here is four such bytes.
    scales, minimums, shared = (blocks["groups"][..., word].copy() for word in range(3))

    def groups(own: NDArray[np.uint32], low: NDArray[np.uint32]) -> Bytes:
        return np.stack([own & 0x3F3F3F3F, low & 0x0F0F0F0F | own >> 2 & 0x30303030], axis=-1).view(np.uint8)

    return _quantized(
        blocks,
        (32, 32),
        integers(5 if _has(blocks, "high") else 4),
        _two_levels(groups(scales, shared), 32, blocks["scale"]),
        offsets=_two_levels(groups(minimums, shared >> 4), 32, -blocks["minimum"]),
    )


def _q6_k(blocks: Blocks) -> Quantized:
    scales = _two_levels(blocks["groups"].view(np.int8), 16, blocks["scale"])
    return _quantized(blocks, (64, 32), integers(6, 32), scales)


def _iq4_xs(blocks: Blocks) -> Quantized:
    groups = unpack_bits(blocks["groups"], 4) | unpack_bits(blocks["groups_high"], 2) << 4
    scales = _two_levels(groups.view(np.int8) - 32, 32, blocks["scale"])
    return _quantized(blocks, (16, 0), IQ4, scales)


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
    20: TensorType("IQ4_NL", _block(scale=_HALF, codes=16), 32, _of_32(IQ4)),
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
