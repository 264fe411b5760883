"""BERT and the encoders that differ from it only in names."""

from dataclasses import replace

from ...checkpoint.fields import Fields
from ..architecture import Architecture, EncoderLayout, LayerShape
from ..rope import Rope

_BERT = EncoderLayout(
    layer="encoder.layer",
    qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
    output="attention.output.dense",
    attention_norm="attention.output.LayerNorm",
    up="intermediate.dense",
    down="output.dense",
    mlp_norm="output.LayerNorm",
)
_DISTILBERT = EncoderLayout(
    layer="transformer.layer",
    qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    output="attention.out_lin",
    attention_norm="sa_layer_norm",
    up="ffn.lin1",
    down="ffn.lin2",
    mlp_norm="output_layer_norm",
)


def bert(config: Fields) -> Architecture:
    return _encoder(config, replace(_BERT, token_types=config.count("type_vocab_size", 2)))


def roberta(config: Fields) -> Architecture:
    first_position = config.get("pad_token_id", int, 1) + 1
    return _encoder(
        config, replace(_BERT, token_types=config.count("type_vocab_size", 2), first_position=first_position)
    )


def distilbert(config: Fields) -> Architecture:
    renamed = config.with_defaults(
        hidden_size=config.count("dim"),
        intermediate_size=config.count("hidden_dim"),
        num_attention_heads=config.count("n_heads"),
        num_hidden_layers=config.count("n_layers"),
        hidden_act=config.get("activation", str, "gelu"),
    )
    return _encoder(renamed, _DISTILBERT)


def _encoder(config: Fields, layout: EncoderLayout) -> Architecture:
    for name, supported in (("hidden_act", "gelu"), ("position_embedding_type", "absolute")):
        if (value := config.get(name, str, supported)) != supported:
            raise config.error(name, f"is {value!r}; supported: {supported}")
    if config.flag("is_decoder"):
        raise config.error("is_decoder", "is not supported")
    hidden_size, heads = config.count("hidden_size"), config.count("num_attention_heads")
    return Architecture(
        vocab_size=config.count("vocab_size"),
        max_length=config.count("max_position_embeddings") - layout.first_position,
        hidden_size=hidden_size,
        intermediate_size=config.count("intermediate_size"),
        heads=heads,
        kv_heads=heads,
        head_size=hidden_size // heads,
        layers=(LayerShape(rope=Rope(())),) * config.count("num_hidden_layers"),
        activation="gelu_tanh",
        norm_eps=config.number("layer_norm_eps", 1e-12),
        attention_scale=(hidden_size // heads) ** -0.5,
        tied_embeddings=True,
        dtype="float16",  # on an accelerator: these models fit its range, and gain from its precision
        encoder=replace(layout, positions=config.count("max_position_embeddings")),
    )
