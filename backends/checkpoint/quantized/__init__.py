"""The one form that quantized weights take in memory, whatever format they were read from."""

from .form import E2M1, E4M3, IQ4, Quantized, Runs, Scales, integers, pack_bits, unpack_bits
from .matrix import Joined, Matrix, Weight, alike_parts, chain, cut, dense, join, parts, parts_with_biases, take_rows

__all__ = [
    "E2M1",
    "E4M3",
    "IQ4",
    "Joined",
    "Matrix",
    "Quantized",
    "Runs",
    "Scales",
    "Weight",
    "alike_parts",
    "chain",
    "cut",
    "dense",
    "integers",
    "join",
    "pack_bits",
    "parts",
    "parts_with_biases",
    "take_rows",
    "unpack_bits",
]
