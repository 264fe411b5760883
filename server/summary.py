"""What exactly is running, for the log at start-up."""

from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from ..backends import CheckpointError
from ..backends.checkpoint import read_config
from ..backends.checkpoint.formats import find_quantization
from ..backends.checkpoint.gguf import is_gguf
from ..backends.machine import host
from .service import Model
from .text.reasoning import REASONING_PARSERS
from .text.tools.formats import TOOL_CALL_PARSERS


def summary(model: Model, api_keys: Sequence[str]) -> dict[str, object]:
    """What was chosen, where the settings left it open. No key is among it."""
    settings = model.settings
    config = model.config
    limits = model.engine.limits
    facts = {
        "version": version("slotserve"),
        "model": settings.model,
        "revision": config.commit or "local",
        "names": ",".join(model.names),
        "task": model.task,
        "backend": model.backend_name,
        "weights": _stored_as(config.model),
        "dtype": settings.dtype,
        "quantization": settings.quantization,
        "precision": limits.precision,
        "devices": config.tensor_parallel_size * config.pipeline_parallel_size,
        "threads": config.threads or host.usable_cores(),
        "context": limits.max_model_len,
        "max_num_seqs": limits.max_num_seqs,
        "max_num_batched_tokens": limits.max_num_batched_tokens,
        "kv_cache_tokens": max((group.blocks * limits.block_size for group in limits.cache_groups), default=None),
        "prefix_caching": "on" if settings.enable_prefix_caching and not limits.whole_prompts else "off",
        "adapters": len(model.adapters.by_name),
        "api_keys": len(api_keys),
    }
    if model.task == "generate":
        form = model.text.chat.reply_format
        tools = (name for name, formats in TOOL_CALL_PARSERS.items() if form.calls in formats)
        reasoning = (name for name, one in REASONING_PARSERS.items() if one == form.reasoning)
        facts |= {
            "speculative": config.speculation.kind if config.speculation and limits.lookahead else "off",
            "tool_format": settings.tool_call_parser or "/".join(tools) or form.calls.opener,
            "reasoning_format": settings.reasoning_parser or next(reasoning, "none"),
            "sampling": ",".join(f"{name}:{value}" for name, value in model.text.defaults.sampling.items()) or "plain",
        }
    return {name: value for name, value in facts.items() if value is not None}


def _stored_as(model: Path) -> str | None:
    if is_gguf(model):
        return "gguf"
    try:
        found = find_quantization(read_config(model))
    except CheckpointError:  # a backend with files of its own
        return None
    return found[0] if found else "plain"
