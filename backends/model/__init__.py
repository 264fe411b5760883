"""The model, written once against `Ops`."""

from ..checkpoint import Weight
from .architecture import Architecture, Transformer
from .decoder import Decoder, DecoderSpec
from .eager import Choices, EagerOps, WeightMover
from .linear import AnyLayer, Block, ForwardContext, Linear, Updates
from .loader import Loader
from .ops import (
    Activation,
    AddNorm,
    Attend,
    Attention,
    AttentionShape,
    Embedding,
    Experts,
    ExpertWeights,
    Function,
    LookupKey,
    Ops,
    QuantizedExperts,
    Rotary,
    RotaryShape,
    Routed,
    Router,
    Routing,
    Step,
    Tensor,
    Window,
)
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
    "Decoder",
    "DecoderSpec",
    "EagerOps",
    "Embedding",
    "ExpertWeights",
    "Experts",
    "ForwardContext",
    "Function",
    "Linear",
    "Loader",
    "LookupKey",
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
