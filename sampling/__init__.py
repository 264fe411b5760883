"""Sampling parameters, the slot buffer that holds them, and the one sampler that reads it."""

from .arrays import Arrays, NumpyArrays
from .draws import Draws
from .grammar import Grammar
from .logprobs import TokenLogprobs
from .params import InvalidParameterError, SamplingParams
from .rules import LogitsProcessor
from .sampler import Sampler
from .slots import HostSlots, SlotBuffer

__all__ = [
    "Arrays",
    "Draws",
    "Grammar",
    "HostSlots",
    "InvalidParameterError",
    "LogitsProcessor",
    "NumpyArrays",
    "Sampler",
    "SamplingParams",
    "SlotBuffer",
    "TokenLogprobs",
]
