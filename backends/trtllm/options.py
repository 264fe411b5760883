from typing import Annotated, Any, Literal

import msgspec

from ..errors import StartupError
from ..interface import BackendOptions

ENGINE_ONLY = (
    "medusa_choices",
    "multi_block_mode",
    "enable_context_fmha_fp32_acc",
    "debug_mode",
    "fail_fast_on_attention_window_too_large",
    "gather_generation_logits",
)
CHECKPOINT_ONLY = ("sampler", "guided_decoding", "llm_arguments")


class TrtllmOptions(BackendOptions, frozen=True, kw_only=True):
    """None leaves the vendor's default."""

    kv_cache_free_gpu_memory_fraction: Annotated[float, msgspec.Meta(gt=0, lt=1)] | None = None
    kv_cache_enable_block_reuse: bool | None = None
    lora_dir: str | None = None  # an adapter for every request that names none
    lora_ckpt_source: Literal["hf", "nemo"] = "hf"

    sampler: Literal["trtllm", "torch"] | None = None
    guided_decoding: bool | None = None
    llm_arguments: dict[str, Any] | None = None  # further keywords for the vendor's `LLM`

    medusa_choices: list[list[int]] | None = None
    multi_block_mode: bool | None = None
    enable_context_fmha_fp32_acc: bool | None = None
    debug_mode: bool | None = None
    fail_fast_on_attention_window_too_large: bool | None = None
    gather_generation_logits: bool | None = None

    def given(self, *names: str) -> dict[str, Any]:
        """Those of the named options that are set."""
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def refuse(self, names: tuple[str, ...], needs: str) -> None:
        """Raise `StartupError` if any of the named options is set."""
        if given := list(self.given(*names)):
            raise StartupError(f"the trtllm option {given[0]} needs {needs} as the model")
