"""The parts of a decoder's layer. Each is a spec that declares its matrices, and builds itself through a `Loader`."""

from .attention import SelfAttention
from .layer import LayerSpec, NormNames, Residual
from .mlp import DenseMlp, ExpertLatent, MlpNames, SparseMlp
from .norm import RmsNorm
from .router import RouterSpec

__all__ = [
    "DenseMlp",
    "ExpertLatent",
    "LayerSpec",
    "MlpNames",
    "NormNames",
    "Residual",
    "RmsNorm",
    "RouterSpec",
    "SelfAttention",
    "SparseMlp",
]
