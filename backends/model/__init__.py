"""The model, written once against `Ops`."""

from .decoder import Decoder
from .ops import (
    Attention,
    AttentionShape,
    Embedding,
    ExpertWeights,
    Function,
    Mixture,
    Ops,
    Rotary,
    Step,
    Tensor,
    Weight,
)

__all__ = [
    "Attention",
    "AttentionShape",
    "Decoder",
    "Embedding",
    "ExpertWeights",
    "Function",
    "Mixture",
    "Ops",
    "Rotary",
    "Step",
    "Tensor",
    "Weight",
]
