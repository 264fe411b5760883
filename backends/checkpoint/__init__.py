"""Reading a model folder: its architecture and its weights."""

from .architecture import Activation, Architecture, Experts, LayerShape
from .families import FAMILIES, read_architecture
from .fields import Fields
from .rope import Rope
from .weights import Weights, open_weights

__all__ = [
    "FAMILIES",
    "Activation",
    "Architecture",
    "Experts",
    "Fields",
    "LayerShape",
    "Rope",
    "Weights",
    "open_weights",
    "read_architecture",
]
