"""Tiny random checkpoints, saved by transformers, which is also their oracle."""

import json
import shutil
from copy import deepcopy

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# No size is a multiple of a vector, a panel or a chunk, so that every kernel meets its ragged edge.
SHAPE = {
    "vocab_size": 203,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "max_position_embeddings": 512,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}

# Three groups of four experts, of which a token sees two.
GROUPED_EXPERTS = {
    "n_routed_experts": 12,
    "n_group": 3,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "n_shared_experts": 2,
    "routed_scaling_factor": 1.6,
    "moe_intermediate_size": 28,
}

_DELTA_NETS = {
    "head_dim": 16,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 6,
    "linear_num_value_heads": 12,
    "linear_key_head_dim": 7,
    "linear_value_head_dim": 5,
}
_QWEN_EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 28,
    "shared_expert_intermediate_size": 20,
}
_CONVOLUTIONS = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
RECURRENT_FAMILIES = {
    "qwen3_5_text": {**_DELTA_NETS, "tie_word_embeddings": True},
    "qwen3_5_moe_text": {**_DELTA_NETS, **_QWEN_EXPERTS, "linear_num_value_heads": 6},
    "qwen3_next": {**_DELTA_NETS, **_QWEN_EXPERTS, "mlp_only_layers": [1], "linear_conv_kernel_dim": 3},
    "nemotron_h": {
        "num_hidden_layers": 5,
        "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp", "linear_attention"],
        "n_groups": 6,
        "mamba_num_heads": 12,
        "mamba_head_dim": 5,
        "ssm_state_size": 7,
        "use_bias": True,
        "n_routed_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 28,
        "moe_shared_expert_intermediate_size": 20,
        "moe_latent_size": 20,
        "routed_scaling_factor": 2.5,
    },
    "lfm2": {**_CONVOLUTIONS, "conv_bias": True, "block_multiple_of": 6, "block_ffn_dim_multiplier": 1.2},
    "lfm2_moe": {
        **_CONVOLUTIONS,
        "conv_L_cache": 5,
        "num_dense_layers": 1,
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 28,
        "routed_scaling_factor": 1.5,
    },
}
LATENT = {
    **GROUPED_EXPERTS,
    "num_key_value_heads": None,
    "q_lora_rank": 30,
    "kv_lora_rank": 44,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 12,
    "v_head_dim": 14,
}
_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}

FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 40},
    "qwen2": {"use_sliding_window": True, "sliding_window": 33, "max_window_layers": 1},
    "qwen3": {"head_dim": 40, "tie_word_embeddings": True},
    "qwen3_moe": {
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 28,
        "norm_topk_prob": True,
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
    },
    "gemma3_text": {
        "num_hidden_layers": 3,
        "sliding_window": 20,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "query_pre_attn_scalar": 20,
    },
    "gemma2": {
        "sliding_window": 20,
        "query_pre_attn_scalar": 20,
        "attn_logit_softcapping": 1.5,
        "final_logit_softcapping": 4.0,
    },
    "gemma4_text": {  # E2B and 26B-A4B in one. The last two layers read the caches of the third and the second
        "num_hidden_layers": 5,
        "layer_types": [f"{kind}_attention" for kind in ("sliding", "full", "sliding", "sliding", "full")],
        "sliding_window": 20,
        "global_head_dim": 24,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 2,
        "moe_intermediate_size": 28,
        "hidden_size_per_layer_input": 10,
        "vocab_size_per_layer_input": 203,
        "final_logit_softcapping": 4.0,
    },
    "gemma4_unified_text": {
        "sliding_window": 20,
        "global_head_dim": 24,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "attention_bias": True,
    },
    "gpt_oss": {"num_local_experts": 6, "num_experts_per_tok": 2, "sliding_window": 20, "swiglu_limit": 1.5},
    "ministral": {"sliding_window": 20, "layer_types": ["full_attention", "sliding_attention"]},
    "ministral3": {
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 700.0,
            "factor": 32.0,
            "original_max_position_embeddings": 16,
            "llama_4_scaling_beta": 0.2,
        },
    },
    "phi3": {"sliding_window": 47, "partial_rotary_factor": 0.5, "original_max_position_embeddings": 512},
    "glm": {"head_dim": 16},
    "glm4": {"head_dim": 16},
    "glm4_moe": {**GROUPED_EXPERTS, "head_dim": 16, "attention_bias": True, "use_qk_norm": True},
    "ernie4_5": {"use_bias": True},
    "ernie4_5_moe": {
        "num_hidden_layers": 3,
        "moe_layer_end_index": 1,
        "moe_num_experts": 6,
        "moe_k": 2,
        "moe_intermediate_size": 28,
    },
    "minimax_m2": {"num_local_experts": 6, "num_experts_per_tok": 2, "partial_rotary_factor": 0.5},
    "mixtral": {"num_local_experts": 6, "num_experts_per_tok": 3, "sliding_window": 45},
    "deepseek_v3": {
        **LATENT,
        "first_k_dense_replace": 1,
        "attention_bias": True,
        "rope_parameters": {**_YARN, "mscale": 0.7, "mscale_all_dim": 1.3},
    },
    "glm4_moe_lite": {**LATENT, "num_key_value_heads": 6, "q_lora_rank": None, "rope_interleave": False},
    "mistral4": {
        **LATENT,
        "head_dim": 22,
        "norm_topk_prob": False,
        "rope_parameters": {**_YARN, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3},
    },
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 30},
    "granite": {
        "attention_multiplier": 0.2,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.4,
        "logits_scaling": 1.7,
        "mlp_bias": True,
    },
    "seed_oss": {"mlp_bias": True},
    "exaone4": {"sliding_window": 27, "sliding_window_pattern": 2},
    "olmo3": {
        "sliding_window": 25,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 700.0},
            "full_attention": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64},
        },
    },
    **RECURRENT_FAMILIES,
}

# What a family's entry cannot keep for one use of `settings_for`, where the rules there do not do.
_LATENT_DEFAULTS = {"num_key_value_heads": 8, "n_routed_experts": 16, "moe_intermediate_size": 28}
_LATENT_ON_NPU = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "num_key_value_heads": 4, "q_lora_rank": 32}
EXCEPTIONS = {
    ("gemma4_text", "defaults"): {"vocab_size_per_layer_input": 203},
    ("gemma4_text", "npu"): {"global_head_dim": 128},
    ("gemma4_unified_text", "npu"): {"global_head_dim": 128},
    ("gpt_oss", "defaults"): {"num_local_experts": 9},
    ("deepseek_v3", "npu"): _LATENT_ON_NPU,
    ("glm4_moe_lite", "npu"): _LATENT_ON_NPU,
    ("mistral4", "npu"): {**_LATENT_ON_NPU, "kv_lora_rank": 256, "head_dim": 74},
    ("deepseek_v3", "defaults"): {**_LATENT_DEFAULTS, "head_dim": 64},
    ("glm4_moe_lite", "defaults"): {**_LATENT_DEFAULTS, "head_dim": 64},
    ("mistral4", "defaults"): {**_LATENT_DEFAULTS, "head_dim": 128},
    ("qwen3_5_text", "defaults"): {"linear_key_head_dim": 8, "head_dim": 16},
    ("qwen3_5_moe_text", "defaults"): {"linear_value_head_dim": 8, "head_dim": 16, "moe_intermediate_size": 4},
    ("qwen3_next", "defaults"): {
        "linear_key_head_dim": 8,
        "head_dim": 16,
        "moe_intermediate_size": 4,
        "num_experts": 12,
    },
    ("nemotron_h", "npu"): {"moe_latent_size": 32},
    ("nemotron_h", "defaults"): {
        "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"],
        "mamba_head_dim": 2,
        "moe_intermediate_size": 28,
        "moe_shared_expert_intermediate_size": 20,
    },
    ("lfm2_moe", "defaults"): {"layer_types": ["conv", "conv", "full_attention", "conv"], "moe_intermediate_size": 28},
    ("glm4_moe", "defaults"): {"n_routed_experts": 9, "moe_intermediate_size": 28},
    ("ernie4_5_moe", "defaults"): {"moe_num_experts": 9, "moe_intermediate_size": 28},
    ("minimax_m2", "defaults"): {"num_local_experts": 9},
    ("qwen3_moe", "defaults"): {"num_local_experts": 9, "moe_intermediate_size": 28},
}
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_EXPERTS_PER_TOKEN = ("num_experts_per_tok", "moe_k", "top_k_experts")


def settings_for(family, use):
    """A family's entry, fitted to a `use`.

    "split": its sizes divide among 2 or 6 ranks. "npu": fused operators take them, and every expert is chosen, since
    float16 would flip a close choice between two. "defaults": only a shape, with all else left to the family.
    """
    settings = {**FAMILIES[family]}
    expert_sizes = [name for name in settings if name.endswith("_intermediate_size")]
    if use == "split":
        settings |= {"intermediate_size": 96, **dict.fromkeys(expert_sizes, 24)}
    elif use == "npu":
        settings |= {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "head_dim": 64}
        for count in filter(None, map(settings.get, _EXPERT_COUNTS)):
            settings |= {name: count for name in _EXPERTS_PER_TOKEN if name in settings}
        if "linear_key_head_dim" in settings:  # a narrow head's output is often near 0, and its norm magnifies rounding
            settings |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
        if "n_group" in settings:
            settings["topk_group"] = settings["n_group"]
    else:
        settings = {"num_hidden_layers": 4, "num_attention_heads": 8, "num_key_value_heads": 4}
    return settings | EXCEPTIONS.get((family, use), {})


def causal_lm(config):
    """transformers' class for it. Its table lacks Mistral 4, which is released only inside a multimodal model."""
    import transformers

    if config.model_type == "mistral4":
        return transformers.Mistral4ForCausalLM
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def save_tiny(folder, family, *, dtype="float32", shard=None, seed=0, **config):
    """Returns the model in float32, with its weights rounded as they were stored."""
    import torch
    from transformers import AutoConfig

    torch.manual_seed(seed)
    settings = AutoConfig.for_model(family, **deepcopy(SHAPE | config))  # it writes into `rope_parameters`
    model = causal_lm(settings)._from_config(settings, dtype=torch.float32)
    model.requires_grad_(False)
    for name, weight in model.named_parameters():
        # The usual start, with plain norms and tiny matrices, would hide most mistakes.
        noise = torch.randn_like(weight) * (0.15 if weight.ndim > 1 else 0.2)
        weight.copy_(weight + noise if "norm" in name else noise)
        if name.endswith("A_log"):  # some heads forget within a token, and others remember hundreds
            weight.copy_(noise * 10 - 2)
        # From a full-sized latent, scores would be so sharp that transformers' own float32 is 7e-4 off its float64.
        if name.endswith("_b_proj.weight") and (rank := weight.shape[1]) > 64:
            weight.mul_((64 / rank) ** 0.5)
    for module in model.modules():  # Gemma 4 leaves the scores' scale to this norm, which training makes small
        if getattr(module, "scaling", None) == 1 and hasattr(module, "k_norm"):
            module.k_norm.weight *= module.head_dim**-0.5
    saved = model.state_dict()
    for name, buffer in model.named_buffers():  # such as a router's bias, which starts at zero
        if name in saved and buffer.is_floating_point():
            buffer += torch.randn_like(buffer) * 0.2
    model.to(getattr(torch, dtype)).save_pretrained(folder, **({"max_shard_size": shard} if shard else {}))
    return load_oracle(folder)


def load_oracle(folder):
    import torch
    from transformers import AutoConfig

    model = causal_lm(AutoConfig.from_pretrained(folder)).from_pretrained(folder, dtype=torch.float32)
    if getattr(model.config, "attn_logit_softcapping", None):  # which its default attention leaves out
        model.set_attn_implementation("eager")
    return model.requires_grad_(False)


def oracle_logprobs(model, tokens):
    import torch

    return model(torch.tensor([list(tokens)])).logits[0].log_softmax(-1).numpy()


def add_text_files(folder, source):
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        shutil.copyfile(source / name, folder / name)


def edit_json(file, *, remove=(), **values):
    content = {key: value for key, value in json.loads(file.read_text()).items() if key not in remove}
    file.write_text(json.dumps({**content, **values}))
