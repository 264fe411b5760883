"""The LoRA adapters that are loaded with the model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from ..checkpoint import Fields
from ..errors import CheckpointError, StartupError
from ..interface import LoadConfig
from .options import TrtllmOptions

# Without gate_up_proj: the vendor swaps its halves for some models and not for others, by no rule that we know.
_MODULES = {
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "qkv_proj": "attn_qkv",
    "o_proj": "attn_dense",
    "gate_proj": "mlp_h_to_4h",
    "up_proj": "mlp_gate",
    "down_proj": "mlp_4h_to_h",
}
_NO_MLP_ADAPTERS = ("mistral", "qwen2")  # the vendor's Mistral ignores them, and its Qwen2 fails on them


@dataclass(frozen=True)
class Adapters:
    paths: list[Path]  # the named ones in order, then the option's
    source: str
    has_default: bool

    @classmethod
    def of(cls, config: LoadConfig, options: TrtllmOptions) -> "Adapters":
        paths = [*config.adapters.values(), *([Path(options.lora_dir)] if options.lora_dir else [])]
        if not paths and options.lora_ckpt_source != "hf":
            raise StartupError("the trtllm option lora_ckpt_source needs --lora-modules or the option lora_dir")
        for path in paths:
            if not path.exists():
                raise StartupError(f"the adapter {path} does not exist")
        return cls(paths, options.lora_ckpt_source, bool(options.lora_dir))

    def index(self, adapter: int) -> int | None:
        """Where in `paths` a row's adapter is."""
        if adapter:
            return adapter - 1
        return len(self.paths) - 1 if self.has_default else None

    def lora_config(self, model_type: str) -> dict[str, Any]:
        """The `LLM` API's `lora_config`, sized for all the adapters. The vendor would go by one only."""
        counts = {"lora_ckpt_source": self.source, "max_loras": len(self.paths), "max_cpu_loras": len(self.paths)}
        if self.source == "nemo":
            return {**counts, "lora_target_modules": ["attn_qkv"]}
        return {
            **counts,
            "max_lora_rank": max(Fields.read(path / "adapter_config.json").count("r") for path in self.paths),
            "lora_target_modules": sorted({module for path in self.paths for module in _modules(path, model_type)}),
            "trtllm_modules_to_hf_modules": {
                vendor: peft for peft, vendor in _MODULES.items()
            },  # its own lacks qkv_proj
        }


def _modules(folder: Path, model_type: str) -> set[str]:
    """The vendor's names for the modules that an adapter changes. Refuses those that it would get wrong."""
    file = folder / "adapter_model.safetensors"
    try:
        with safe_open(file, "numpy") as weights:
            names = list(weights.keys())
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"{file}: {error}") from None
    modules = set()
    for name in names:
        module = name.partition(".lora_")[0].rpartition(".")[2]
        is_dense = module in _MODULES and "expert" not in name
        if not is_dense or not name.endswith((".lora_A.weight", ".lora_B.weight")):
            raise CheckpointError(f"{file}: the trtllm backend cannot apply {name}; merge this adapter into the model")
        if model_type in _NO_MLP_ADAPTERS and _MODULES[module].startswith("mlp"):
            raise CheckpointError(
                f"{file}: TensorRT-LLM cannot apply {name} to a {model_type} model; merge this adapter into the model"
            )
        modules.add(_MODULES[module])
    return modules
