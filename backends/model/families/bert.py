"""BERT and the encoders that differ little from it."""

from dataclasses import replace

from ...checkpoint import Fields
from ..encoder import EncoderNames, EncoderSpec
from .common import layer_count

_BERT = EncoderNames(
    layer="encoder.layer",
    qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
    output="attention.output.dense",
    attention_norm="attention.output.LayerNorm",
    up="intermediate.dense",
    down="output.dense",
    mlp_norm="output.LayerNorm",
)
_DISTILBERT = EncoderNames(
    layer="transformer.layer",
    qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    output="attention.out_lin",
    attention_norm="sa_layer_norm",
    up="ffn.lin1",
    down="ffn.lin2",
    mlp_norm="output_layer_norm",
)
_MPNET = replace(
    _BERT,
    qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
    output="attention.attn.o",
    attention_norm="attention.LayerNorm",
)


def bert(config: Fields) -> EncoderSpec:
    return _encoder(config, _BERT, token_types=config.count("type_vocab_size", 2))


def roberta(config: Fields) -> EncoderSpec:
    first_position = config.get("pad_token_id", int, 1) + 1
    return _encoder(config, _BERT, token_types=config.count("type_vocab_size", 2), first_position=first_position)


def mpnet(config: Fields) -> EncoderSpec:
    buckets = config.count("relative_attention_num_buckets", 32)
    if buckets != 32:  # transformers sizes the table by it, and then uses 32 whatever it says
        raise config.error("relative_attention_num_buckets", f"is {buckets}; supported: 32")
    return replace(_encoder(config, _MPNET, first_position=2), offset_buckets=buckets)


def distilbert(config: Fields) -> EncoderSpec:
    renamed = config.with_defaults(
        hidden_size=config.count("dim"),
        intermediate_size=config.count("hidden_dim"),
        num_attention_heads=config.count("n_heads"),
        num_hidden_layers=config.count("n_layers"),
        hidden_act=config.get("activation", str, "gelu"),
    )
    return _encoder(renamed, _DISTILBERT)


def _encoder(config: Fields, names: EncoderNames, *, token_types: int = 0, first_position: int = 0) -> EncoderSpec:
    for name, supported in (("hidden_act", "gelu"), ("position_embedding_type", "absolute")):
        if (value := config.get(name, str, supported)) != supported:
            raise config.error(name, f"is {value!r}; supported: {supported}")
    if config.flag("is_decoder"):
        raise config.error("is_decoder", "is not supported")
    return EncoderSpec(
        vocab_size=config.count("vocab_size"),
        max_length=config.count("max_position_embeddings") - first_position,
        hidden_size=config.count("hidden_size"),
        dtype="float16",  # on an accelerator: these models fit its range, and gain from its precision
        names=names,
        layer_count=layer_count(config),
        heads=config.count("num_attention_heads"),
        intermediate_size=config.count("intermediate_size"),
        norm_eps=config.number("layer_norm_eps", 1e-12),
        positions=config.count("max_position_embeddings"),
        first_position=first_position,
        token_types=token_types,
    )
