"""The model, written once against `Ops`."""

from .decoder import Decoder
from .encoder import Encoder
from .ops import (
    Attention,
    AttentionShape,
    Embedding,
    ExpertWeights,
    Function,
    LookupKey,
    Mixture,
    Ops,
    Rotary,
    Step,
    Tensor,
    Weight,
    WeightMover,
)

__all__ = [
    "Attention",
    "AttentionShape",
    "Decoder",
    "Embedding",
    "Encoder",
    "ExpertWeights",
    "Function",
    "LookupKey",
    "Mixture",
    "Ops",
    "Rotary",
    "Step",
    "Tensor",
    "Weight",
    "WeightMover",
]
