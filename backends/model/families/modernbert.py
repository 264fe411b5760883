"""ModernBERT."""

from ...checkpoint import Fields
from ..modernbert import ModernBertSpec
from ..rope import read_rope
from .common import read_layer_types, rope_section, saved_dtype


def modernbert(config: Fields) -> ModernBertSpec:
    if (activation := config.get("hidden_activation", str, "gelu")) != "gelu":
        raise config.error("hidden_activation", f"is {activation!r}; supported: gelu")
    config = config.with_defaults(global_rope_theta=160_000.0, max_position_embeddings=8192)
    hidden_size, heads = config.count("hidden_size"), config.count("num_attention_heads")
    head_size = hidden_size // heads
    # A null local theta once meant the global one.
    local_theta = "local_rope_theta" if config.values.get("local_rope_theta", True) else "global_rope_theta"
    local_section = rope_section(config, "full_attention" if "rope_scaling" in config else "sliding_attention")
    kinds = {
        "full_attention": (read_rope(config, rope_section(config), head_size, "global_rope_theta"), None),
        "sliding_attention": (
            read_rope(config, local_section, head_size, local_theta),
            config.count("local_attention", 128) // 2 + 1,
        ),
    }
    period = config.count("global_attn_every_n_layers", 3)
    types = read_layer_types(config, kinds, lambda layer: "sliding_attention" if layer % period else "full_attention")
    return ModernBertSpec(
        vocab_size=config.count("vocab_size"),
        max_length=config.count("max_position_embeddings"),
        hidden_size=hidden_size,
        dtype=saved_dtype(config),
        layers=tuple(kinds[kind] for kind in types),
        heads=heads,
        intermediate_size=config.count("intermediate_size"),
        norm_eps=config.number("norm_eps", 1e-5),
        norm_bias=config.flag("norm_bias"),
        attention_bias=config.flag("attention_bias"),
        mlp_bias=config.flag("mlp_bias"),
    )
