"""The parts of a decoder's layer. Each is a spec that declares its matrices, and builds itself through a `Loader`."""

from .attention import AttentionNames, SelfAttention
from .latent import LatentAttention
from .layer import LayerSpec, Mixer, NormNames, Residual
from .mlp import DenseMlp, ExpertLatent, MlpNames, SparseMlp
from .norm import RmsNorm
from .recurrent import GatedDeltaNet, Mamba2, RecurrentMixer, ShortConvolution
from .router import RouterSpec

__all__ = [
    "AttentionNames",
    "DenseMlp",
    "ExpertLatent",
    "GatedDeltaNet",
    "LatentAttention",
    "LayerSpec",
    "Mamba2",
    "Mixer",
    "MlpNames",
    "NormNames",
    "RecurrentMixer",
    "Residual",
    "RmsNorm",
    "RouterSpec",
    "SelfAttention",
    "ShortConvolution",
    "SparseMlp",
]
