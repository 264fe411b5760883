"""From a `config.json` to an `Architecture`, one function for each model family."""

from collections.abc import Callable
from pathlib import Path

from ...checkpoint import Fields, read_config
from ...checkpoint.formats import read_format
from ..architecture import Architecture
from . import (
    bert,
    deepseek,
    ernie,
    gemma,
    gemma4,
    glm,
    gpt_oss,
    lfm,
    llama,
    minimax,
    mistral,
    modernbert,
    nemotron,
    olmo,
    qwen,
    qwen_hybrid,
)
from .nesting import WRAPPERS, text_config
from .unserved import refuse_unserved

FAMILIES: dict[str, Callable[[Fields], Architecture]] = {
    "llama": llama.llama,
    "mistral": mistral.mistral,
    "ministral": mistral.mistral,
    "ministral3": mistral.ministral3,
    "mixtral": mistral.mixtral,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3_moe": qwen.qwen3_moe,
    "qwen3_vl_text": qwen.qwen3_vl_text,
    "qwen3_vl_moe_text": qwen.qwen3_vl_moe_text,
    "qwen3_next": qwen_hybrid.qwen3_next,
    "qwen3_5_text": qwen_hybrid.qwen3_5_text,
    "qwen3_5_moe_text": qwen_hybrid.qwen3_5_moe_text,
    "nemotron_h": nemotron.nemotron_h,
    "lfm2": lfm.lfm2,
    "lfm2_moe": lfm.lfm2_moe,
    "gemma2": gemma.gemma2,
    "gemma3_text": gemma.gemma3_text,
    "gemma4_text": gemma4.gemma4_text,
    "gemma4_unified_text": gemma4.gemma4_unified_text,
    "gpt_oss": gpt_oss.gpt_oss,
    "phi3": llama.phi3,
    "glm": glm.glm,
    "glm4": glm.glm4,
    "glm4_moe": glm.glm4_moe,
    "ernie4_5": ernie.ernie4_5,
    "ernie4_5_moe": ernie.ernie4_5_moe,
    "minimax_m2": minimax.minimax_m2,
    "deepseek_v3": deepseek.deepseek_v3,
    "kimi_k2": deepseek.deepseek_v3,
    "glm4_moe_lite": deepseek.glm4_moe_lite,
    "mistral4": deepseek.mistral4,
    "smollm3": llama.smollm3,
    "granite": llama.granite,
    "seed_oss": llama.seed_oss,
    "olmo3": olmo.olmo3,
    "exaone4": olmo.exaone4,
    "bert": bert.bert,
    "distilbert": bert.distilbert,
    "roberta": bert.roberta,
    "xlm-roberta": bert.roberta,
    "mpnet": bert.mpnet,
    "modernbert": modernbert.modernbert,
}


def read_architecture(folder: Path) -> Architecture:
    return architecture_of(read_config(folder))


def architecture_of(config: Fields) -> Architecture:
    text = text_config(config)
    family = text.get("model_type", str)
    if family not in FAMILIES:
        refuse_unserved(text)
        raise text.error("model_type", f"is {family!r}; supported: {', '.join([*FAMILIES, *WRAPPERS])}")
    read_format(config)  # so that one that cannot be honoured is refused before the weights are fetched
    return FAMILIES[family](text)
