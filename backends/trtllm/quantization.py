"""Which quantized checkpoints TensorRT-LLM reads. It would take the others' tensors for plain ones, or for FP8."""

from ..checkpoint import Fields
from ..checkpoint.formats import MODELOPT_CONFIG, find_quantization
from ..checkpoint.formats.compressed_tensors import CompressedTensors

_METHODS = ("modelopt", "fp8", "compressed-tensors", "mxfp4", "mxfp8", "nvfp4")
_ADVICE = "which the trtllm backend does not read; try --backend torch"


def check_quantization(model: Fields) -> bool:
    """Whether the model of this `config.json` is quantized. Raises `CheckpointError` if the vendor cannot read it."""
    if (model.file.parent / MODELOPT_CONFIG).exists():  # the vendor then looks no further
        return True
    if (found := find_quantization(model)) is None:
        return False
    method, settings = found
    if method not in _METHODS:
        raise settings.error("quant_method", f"is {method!r}, {_ADVICE}")
    if method == "fp8" and (block := settings.get("weight_block_size", list[int], None)) != [128, 128]:
        raise settings.error("weight_block_size", f"is {block or 'absent'} and not [128, 128], {_ADVICE}")
    if method == "compressed-tensors":
        CompressedTensors(settings)  # refuses transforms and sparsity, which the vendor would pass over
        groups = settings.section("config_groups")
        for group in map(groups.section, groups.values):
            if "weights" in group and group.section("weights").get("type", str, "int") != "float":
                raise group.error("weights.type", f"is 'int', {_ADVICE}")
    return True
