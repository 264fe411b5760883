"""Multimodal models, which keep their decoder's config in `text_config`."""

from dataclasses import replace
from typing import Any

from ...checkpoint import Fields

# Each one's `model_type`, and its decoder's where that is left out. Only models whose text needs nothing from the
# rest belong here: some others add cross-attention, or let a prompt attend both ways.
WRAPPERS = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "idefics3": "llama",
    "smolvlm": "llama",
    "mistral3": "mistral",
    "kimi_k25": "kimi_k2",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}


def text_config(config: Fields) -> Fields:
    """The decoder's config, with what it leaves to the one around it."""
    if (wrapper := config.get("model_type", str)) not in WRAPPERS:
        return config
    text = config.section("text_config")
    tying = "tie_word_embeddings"
    values: dict[str, Any] = {"model_type": text.get("model_type", str, WRAPPERS[wrapper])}
    for part in (config, text):
        values |= {name: part.values[name] for name in ("dtype", "torch_dtype", tying) if name in part}
    if tying in config and tying in text and config.flag(tying) != text.flag(tying):
        values[tying] = None  # releases of transformers differ on which one counts, so the tensors decide
    return replace(text, values={**text.values, **values})
