"""E4M3 as bytes, converted by integer arithmetic, since Triton has the type only from sm_89 on."""

import triton
import triton.language as tl


@triton.jit
def from_e4m3(codes):
    """To float32. The bits go where float16 has them, whose exponent's bias is 8 more. NaN reads as 480."""
    bits = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000
    return bits.to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def to_e4m3(values):
    """The nearest code, or the even one of two. What is beyond 448 becomes 448."""
    values = values.to(tl.float32)
    size = tl.minimum(tl.abs(values), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15  # the sum's last bit is worth 2**-9, as the code's is
    sign = (values.to(tl.int32, bitcast=True) >> 24) & 128
    return (tl.where(size < 0.015625, subnormal, normal) | sign).to(tl.uint8)


@triton.jit
def round_activations(codes, scales, inputs, width, padded_width: tl.constexpr):
    """A token's scale is the power of two that brings its largest value to between 128 and 256."""
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, padded_width)
    values = tl.load(inputs + token * width + columns, mask=columns < width, other=0.0).to(tl.float32)
    largest = tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, axis=0) >> 23
    exponent = tl.maximum(largest, 26) - 7
    inverse = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    tl.store(codes + token * width + columns, to_e4m3(values * inverse), mask=columns < width)
    # The codes do not say that a value was not finite, so the scale does.
    tl.store(scales + token, tl.where(largest == 255, 0x7FC00000, exponent << 23).to(tl.float32, bitcast=True))
