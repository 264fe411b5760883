"""The operator's further arguments for the vendor's `LLM`."""

from collections.abc import Mapping
from typing import Any

from ..errors import StartupError

# Arguments that our limits or our requests depend on, and what sets each.
_RESERVED = {
    "model": "MODEL",
    "revision": "--revision",
    "dtype": "--dtype",
    "tensor_parallel_size": "--tensor-parallel-size",
    "pipeline_parallel_size": "--pipeline-parallel-size",
    "moe_expert_parallel_size": "--enable-expert-parallel",
    "moe_tensor_parallel_size": "--enable-expert-parallel",
    "max_batch_size": "--max-num-seqs",
    "max_seq_len": "--max-model-len",
    "max_input_len": "--max-model-len",
    "max_num_tokens": "--max-num-batched-tokens",
    "lora_config": "--lora-modules",
    "enable_lora": "--lora-modules",
    "speculative_config": "--speculative",
    "decoding_config": "--speculative",
    "sampler_type": "the option sampler",
    "guided_decoding_backend": "the option guided_decoding",
    "skip_tokenizer_init": "the option guided_decoding",
    "kv_cache_config.max_tokens": "--kv-cache-tokens",
    "kv_cache_config.free_gpu_memory_fraction": "the option kv_cache_free_gpu_memory_fraction",
    "kv_cache_config.enable_block_reuse": "the option kv_cache_enable_block_reuse",
    "backend": None,
    "tokenizer": None,
    "context_parallel_size": None,
    "enable_chunked_prefill": None,
    "max_beam_width": None,
    "num_postprocess_workers": None,
}
_SECTIONS = ("kv_cache_config", "scheduler_config")  # those that we look into


class LlmArguments:
    """The option `llm_arguments`. The constructor refuses what is wrong whatever the other settings are."""

    def __init__(self, given: Mapping[str, Any] | None) -> None:
        self._given = dict(given or {})
        names = list(self._given)
        for section in _SECTIONS:
            if not isinstance(self._given.get(section, {}), dict):
                raise StartupError(f"in the trtllm option llm_arguments, {section} must be a JSON object")
            names += [f"{section}.{name}" for name in self.section(section)]
        for name in names:
            if name in _RESERVED:
                raise _refusal(name, f"use {_RESERVED[name]}" if _RESERVED[name] else "slotserve depends on its value")

    def section(self, name: str) -> dict[str, Any]:
        return dict(self._given.get(name, {}))

    @property
    def quantizes_cache(self) -> bool:
        return bool(self.section("kv_cache_config").get("dtype", "auto") != "auto")

    def refuse_eviction(self) -> None:
        """A request that the vendor evicts comes back with its output in its prompt, and its grammar at the start."""
        if self.section("scheduler_config").get("capacity_scheduler_policy") == "MAX_UTILIZATION":
            raise _refusal(
                "scheduler_config.capacity_scheduler_policy",
                "MAX_UTILIZATION restarts grammars, so it needs the option guided_decoding=false",
            )

    def require(self, name: str, value: Any, reason: str) -> None:
        """Set an argument that another setting needs, unless the operator has given it another value."""
        if self._given.setdefault(name, value) != value:
            raise _refusal(name, reason)

    def keywords(self) -> dict[str, Any]:
        return dict(self._given)


def _refusal(name: str, reason: str) -> StartupError:
    return StartupError(f"the trtllm option llm_arguments cannot set {name}: {reason}")
