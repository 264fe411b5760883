"""What llama.cpp's converter does to each family: its name for it, and how it stores the tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..fields import Fields

MODEL_MODULES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
# Those in `blk.N`, which is `model.layers.N`. Experts are stacked, and `{}` stands for one's number.
_LAYER_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "post_ffw_norm": "post_feedforward_layernorm",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps": "mlp.experts.{}.gate_proj",
    "ffn_up_exps": "mlp.experts.{}.up_proj",
    "ffn_gate_up_exps": "mlp.experts.{}.gate_up_proj",
    "ffn_down_exps": "mlp.experts.{}.down_proj",
}
_GATE_IN_UP = {"ffn_up": "mlp.gate_up_proj"}
_GLM4_NORMS = {"post_attention_norm": "post_self_attn_layernorm", "post_ffw_norm": "post_mlp_layernorm"}
_MIXTRAL_EXPERTS = {
    "ffn_gate_inp": "block_sparse_moe.gate",
    "ffn_gate_exps": "block_sparse_moe.experts.{}.w1",
    "ffn_up_exps": "block_sparse_moe.experts.{}.w3",
    "ffn_gate_up_exps": "block_sparse_moe.experts.{}.gate_up_proj",
    "ffn_down_exps": "block_sparse_moe.experts.{}.w2",
}
_GRANITE_SCALES = {
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}


@dataclass(frozen=True)
class Family:
    model_type: str
    modules: Mapping[str, str] = field(default_factory=dict)  # those of a layer that have other names than usual
    keys: Mapping[str, str] = field(default_factory=dict)  # more of the config's numbers, with the key of each
    constants: Mapping[str, Any] = field(default_factory=dict)  # fields of the config that no key holds
    interleaves_rope: bool = False  # the rows of each query and key head are reordered, so that pairs are neighbours
    norm_offset: float = 0.0  # has been added to the norms' weights
    window_period: int | None = None  # one layer in so many is full, where the file has a window and no pattern
    local_rope_theta: float | None = None  # of the layers that slide, where it is not the others'

    def module(self, name: str) -> str | None:
        return self.modules.get(name) or _LAYER_MODULES.get(name)


# By `general.architecture`.
FAMILIES = {
    "llama": Family("llama", interleaves_rope=True),  # Mistral too
    "qwen2": Family("qwen2"),
    "qwen3": Family("qwen3"),
    "qwen3moe": Family("qwen3_moe", constants={"norm_topk_prob": True}),
    "gemma3": Family(
        "gemma3_text", {"ffn_norm": "pre_feedforward_layernorm"}, norm_offset=1, window_period=6, local_rope_theta=1e4
    ),
    "phi3": Family("phi3", _GATE_IN_UP),
    "chatglm": Family("glm", _GATE_IN_UP),
    "glm4": Family("glm4", _GATE_IN_UP | _GLM4_NORMS),
    "ernie4_5": Family("ernie4_5"),
    "smollm3": Family("smollm3", interleaves_rope=True),
    "granite": Family("granite", keys=_GRANITE_SCALES, interleaves_rope=True),
    "seed_oss": Family("seed_oss"),
    "olmo2": Family("olmo3", window_period=4),  # OLMo 2 is OLMo 3 without a window
    "exaone4": Family("exaone4", window_period=4),
}


def family_of(metadata: Fields) -> tuple[Family, Fields]:
    """A file's family, and the keys under its architecture's name."""
    if (kind := metadata.get("general.type", str, "model")) != "model":
        raise metadata.error("general.type", f"is {kind!r}, and not a model")
    name = metadata.get("general.architecture", str)
    if name not in FAMILIES:
        raise metadata.error("general.architecture", f"is {name[:80]!r}; supported: {', '.join(FAMILIES)}")
    prefix = f"{name}."
    own = {key.removeprefix(prefix): value for key, value in metadata.values.items() if key.startswith(prefix)}
    family = FAMILIES[name]
    if name == "llama" and own.get("expert_count"):
        family = replace(family, model_type="mixtral", modules=_MIXTRAL_EXPERTS)
    return family, Fields(metadata.file, own, prefix)
