"""The quantized formats of safetensors checkpoints. Their modules are shown as the tensors that a model asks for."""

from collections.abc import Callable, Collection

import numpy as np

from ...errors import CheckpointError
from ..container import Weights
from ..fields import Fields
from ..gguf import is_gguf
from ..quantized.form import Quantized
from ..quantized.matrix import Weight, cut
from ..safetensors import Safetensors
from .awq import Awq
from .compressed_tensors import CompressedTensors
from .format import Format, Module, Readers
from .fp8 import Fp8
from .gptq import Gptq
from .modelopt import ModelOpt
from .modelslim import ModelSlim
from .mxfp4 import Mxfp4

MODELOPT_CONFIG = "hf_quant_config.json"
MODELSLIM_CONFIG = "quant_model_description.json"

_FORMATS: dict[str, Callable[[Fields], Format]] = {
    "fp8": Fp8,
    "compressed-tensors": CompressedTensors,
    "awq": Awq,
    "gptq": Gptq,
    "modelopt": ModelOpt,
    "mxfp4": Mxfp4,
    "modelslim": ModelSlim,
}
# These say how to round activations and the cache. Only W8A8's are read, and none is a tensor of the model.
_CALIBRATION = frozenset(
    "input_scale input_global_scale input_zero_point activation_scale output_scale output_zero_point q_scale k_scale "
    "v_scale kv_scale prob_scale k_zero_point v_zero_point kv_cache_scale kv_cache_offset".split()
)


def find_quantization(config: Fields) -> tuple[str, Fields] | None:
    """The method that the model of this `config.json` is quantized by, and that method's settings."""
    if is_gguf(config.file):  # the files beside it may be another model's
        return None
    folder = config.file.parent
    if (folder / MODELSLIM_CONFIG).exists():
        return "modelslim", Fields.read(folder / MODELSLIM_CONFIG)
    for part in (config, config.section("text_config")):
        if "quantization_config" in part:
            settings = part.section("quantization_config")
            is_modelopt = "quant_method" not in settings and ("quant_algo" in settings or "quantization" in settings)
            return "modelopt" if is_modelopt else settings.get("quant_method", str), settings
    if (folder / MODELOPT_CONFIG).exists():
        return "modelopt", Fields.read(folder / MODELOPT_CONFIG)
    return None


def read_format(config: Fields) -> Format | None:
    """Needs no weights, and raises `CheckpointError` for a format that cannot be honoured."""
    if (found := find_quantization(config)) is None:
        return None
    method, settings = found
    if method not in _FORMATS:
        raise settings.error("quant_method", f"is {method!r}; supported: {', '.join(_FORMATS)}")
    return _FORMATS[method](settings)


class QuantizedWeights(Weights):
    """Hides the tensors that the format accounts for. Any other stays in sight, for the loader to refuse."""

    def __init__(self, files: Safetensors, stored_as: Format) -> None:
        self.source = files.source
        self._files = files
        self._readers: Readers = {}
        self._latest: tuple[str, Weight | Quantized] | None = None
        hidden = {name for name in files.names if name.rpartition(".")[2] in _CALIBRATION}
        for module in dict.fromkeys(name.rpartition(".")[0] for name in files.names):
            if readers := stored_as.readers(Module(files, module)):
                self._readers |= {f"{module}.{name}": reader for name, reader in readers.items()}
                hidden.update(f"{module}.{tensor}" for tensor in stored_as.stored)
        self._names = dict.fromkeys([*(name for name in files.names if name not in hidden), *self._readers])

    @property
    def names(self) -> Collection[str]:
        return self._names.keys()

    def shape(self, name: str) -> tuple[int, ...]:
        return self._whole(name).shape if name in self._readers else self._files.shape(name)

    def load(self, name: str, part: tuple[slice, ...]) -> Weight | Quantized:
        return cut(self._whole(name), part) if name in self._readers else self._files.load(name, part)

    def error(self, name: str, problem: str) -> CheckpointError:
        return self._files.error(name, problem)

    def _whole(self, name: str) -> Weight | Quantized:
        """The latest is kept, since a tensor is asked for its shape and then for its parts."""
        if self._latest is None or self._latest[0] != name:
            self._latest = name, self._decode(name)
        return self._latest[1]

    def _decode(self, name: str) -> Weight | Quantized:
        with np.errstate(all="ignore"):  # some formats divide by a stored number
            tensor = self._readers[name]()
            if isinstance(tensor, Quantized) and not np.isfinite(tensor.scales.values(tensor.inputs)).all():
                raise self.error(name, "has a scale that is not a finite number")
        return tensor
