"""The model, written once against `Ops`."""

from ..checkpoint import Weight
from .architecture import Architecture, Transformer
from .decoder import Decoder, DecoderSpec
from .eager import Choices, EagerOps, Movable, WeightMover
from .linear import AnyLayer, Block, ForwardContext, ImageRows, Linear, Updates
from .loader import Loader
from .operands import (
    Activation,
    AttentionShape,
    ClampedSwiglu,
    ExpertWeights,
    Function,
    Gating,
    QuantizedExperts,
    RotaryShape,
    Routing,
    Tensor,
    Window,
)
from .ops import AddNorm, Attend, Attention, Embedding, Experts, LookupKey, Ops, Rotary, Routed, Router, Step
from .site import Axis, Site, Split

__all__ = [
    "Activation",
    "AddNorm",
    "AnyLayer",
    "Architecture",
    "Attend",
    "Attention",
    "AttentionShape",
    "Axis",
    "Block",
    "Choices",
    "ClampedSwiglu",
    "Decoder",
    "DecoderSpec",
    "EagerOps",
    "Embedding",
    "ExpertWeights",
    "Experts",
    "ForwardContext",
    "Function",
    "Gating",
    "ImageRows",
    "Linear",
    "Loader",
    "LookupKey",
    "Movable",
    "Ops",
    "QuantizedExperts",
    "Rotary",
    "RotaryShape",
    "Routed",
    "Router",
    "Routing",
    "Site",
    "Split",
    "Step",
    "Tensor",
    "Transformer",
    "Updates",
    "Weight",
    "WeightMover",
    "Window",
]
