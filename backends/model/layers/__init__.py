"""The parts of a decoder's layer. Each is a spec that declares its matrices, and builds itself through a `Loader`."""

from .attention import SelfAttention
from .layer import LayerSpec, NormNames, Residual
from .mlp import DenseMlp, ExpertNames, SparseMlp
from .norm import RmsNorm

__all__ = ["DenseMlp", "ExpertNames", "LayerSpec", "NormNames", "Residual", "RmsNorm", "SelfAttention", "SparseMlp"]
