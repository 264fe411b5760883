"""DeepSeek V3, and the families that took up its latent attention: Kimi K2, GLM-4.7-Flash and Mistral Small 4."""

from dataclasses import replace

from ...checkpoint import Fields
from ..decoder import DecoderSpec
from ..layers import LatentAttention, LayerSpec, RouterSpec
from ..rope import read_rope, with_query_growth, yarn_magnitude
from .common import read_decoder, rope_section
from .experts import read_biased_router, read_grouped_router, read_sparse_after_dense


def deepseek_v3(config: Fields) -> DecoderSpec:
    config = config.with_defaults(
        q_lora_rank=1536,
        n_group=8,
        topk_group=4,
        num_experts_per_tok=8,
        routed_scaling_factor=2.5,
        first_k_dense_replace=3,
    )
    return _decoder(config, read_biased_router(config))


def glm4_moe_lite(config: Fields) -> DecoderSpec:
    config = config.with_defaults(
        q_lora_rank=768,
        qk_nope_head_dim=192,
        v_head_dim=256,
        num_experts_per_tok=4,
        routed_scaling_factor=1.8,
        first_k_dense_replace=1,
        rms_norm_eps=1e-5,
    )
    return _decoder(config, read_biased_router(config))


def mistral4(config: Fields) -> DecoderSpec:
    yarn = {"type": "yarn", "factor": 128, "original_max_position_embeddings": 8192, "mscale": 1, "mscale_all_dim": 1}
    config = config.with_defaults(
        q_lora_rank=1024,
        kv_lora_rank=256,
        qk_nope_head_dim=64,
        num_experts_per_tok=4,
        rope_parameters={**yarn, "llama_4_scaling_beta": 0.1},
    )
    return _decoder(config, read_grouped_router(config))


def _decoder(config: Fields, router: RouterSpec) -> DecoderSpec:
    attention = _read_attention(config)
    return read_decoder(config, [LayerSpec(attention, mlp) for mlp in read_sparse_after_dense(config, router)])


def _read_attention(config: Fields) -> LatentAttention:
    plain_size, rope_size = config.count("qk_nope_head_dim", 128), config.count("qk_rope_head_dim", 64)
    if rope_size % 2:
        raise config.error("qk_rope_head_dim", f"is {rope_size}, and must be even")
    if config.flag("attention_bias") and "q_lora_rank" not in config:
        raise config.error("attention_bias", "is not supported without q_lora_rank")
    ropes = rope_section(config)
    scale = (plain_size + rope_size) ** -0.5
    if "mscale_all_dim" in ropes and "factor" in ropes:  # YaRN's temperature, here for the unturned features too
        scale *= yarn_magnitude(ropes.number("factor"), ropes.get("mscale_all_dim", float)) ** 2
    # `partial_rotary_factor` only restates which part of a head is turned.
    whole = replace(ropes, values={**ropes.values, "partial_rotary_factor": 1})
    return LatentAttention(
        hidden_size=config.count("hidden_size"),
        heads=config.count("num_attention_heads"),
        query_latent_size=config.count("q_lora_rank") if "q_lora_rank" in config else None,
        latent_size=config.count("kv_lora_rank", 512),
        plain_size=plain_size,
        value_size=config.count("v_head_dim", 128),
        scale=scale,
        rope=with_query_growth(read_rope(config, whole, rope_size), ropes),
        interleaved_rope=config.flag("rope_interleave", True),
        bias=config.flag("attention_bias"),
    )
