"""Readers of the fields that most decoders' configs share. A family changes what they give with `replace`."""

from collections.abc import Callable, Collection, Iterable

from ...checkpoint import Fields
from ..decoder import DecoderSpec
from ..layers import DenseMlp, LayerSpec, RmsNorm, SelfAttention
from ..operands import Activation, Window
from ..rope import read_rope

MAX_LAYERS = 4096
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}


def read_decoder(config: Fields, layers: Iterable[LayerSpec]) -> DecoderSpec:
    """The model around its layers."""
    if not config.flag("is_causal", True):
        raise config.error("is_causal", "is false, and a decoder that attends both ways is not supported")
    layers = tuple(layers)
    attentions = [layer.attention for layer in layers if layer.attention]
    if not attentions:
        raise config.error("model_type", "has no layer with attention here, and such a model is not supported")
    stretched = [attention.rope.max_length or 0 for attention in attentions if attention.rope]
    leaves_tying_open = config.values.get("tie_word_embeddings", False) is None
    return DecoderSpec(
        vocab_size=config.count("vocab_size"),
        max_length=max([config.count("max_position_embeddings"), *stretched]),
        hidden_size=config.count("hidden_size"),
        dtype=saved_dtype(config),
        layers=layers,
        norm=RmsNorm(config.number("rms_norm_eps", 1e-6)),
        tied_embeddings=None if leaves_tying_open else config.flag("tie_word_embeddings"),
    )


def read_attention(config: Fields, *, bias: bool = False) -> SelfAttention:
    """Attention over the whole context, with rope."""
    hidden_size, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads, head_size = config.count("num_key_value_heads", heads), config.count("head_dim", hidden_size // heads)
    if heads % kv_heads:
        raise config.error("num_key_value_heads", f"is {kv_heads}, which does not divide the {heads} attention heads")
    return SelfAttention(
        hidden_size=hidden_size,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        scale=head_size**-0.5,
        rope=read_rope(config, rope_section(config), head_size),
        qkv_bias=bias,
        output_bias=bias,
    )


def read_mlp(config: Fields, *, bias: bool = False, activation_field: str = "hidden_act") -> DenseMlp:
    return DenseMlp(
        hidden_size=config.count("hidden_size"),
        intermediate_size=config.count("intermediate_size"),
        activation=read_activation(config, activation_field),
        bias=bias,
    )


def layer_count(config: Fields) -> int:
    if (count := config.count("num_hidden_layers")) > MAX_LAYERS:
        raise config.error("num_hidden_layers", f"is {count}, over the limit of {MAX_LAYERS}")
    return count


def read_windows(config: Fields, slides: Callable[[int], bool] = lambda layer: True) -> list[Window]:
    """Each layer's window. `slides` is the family's rule for a config that does not list its `layer_types`."""
    if "sliding_window" not in config:
        return [Window()] * layer_count(config)
    windows = {"full_attention": Window(), "sliding_attention": Window(config.count("sliding_window"))}
    kinds = read_layer_types(config, windows, lambda layer: "sliding_attention" if slides(layer) else "full_attention")
    return [windows[kind] for kind in kinds]


def read_layer_types(config: Fields, known: Collection[str], usual: Callable[[int], str]) -> list[str]:
    """Each layer's type. `usual` is the family's rule for a config that does not list them."""
    count = layer_count(config)
    kinds: list[str] = config.get("layer_types", list[str]) if "layer_types" in config else [*map(usual, range(count))]
    if len(kinds) != count:
        raise config.error("layer_types", f"has {len(kinds)} entries for {count} layers")
    if unknown := [kind for kind in kinds if kind not in known]:
        raise config.error("layer_types", f"has {unknown[0]!r}; supported: {', '.join(known)}")
    return kinds


def rope_section(config: Fields, layer_type: str = "full_attention") -> Fields:
    """The rope parameters of one type of layer. Where a config has one set for all, it is the full layers'."""
    ropes = config.section("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")
    return ropes if layer_type == "full_attention" and layer_type not in ropes else ropes.section(layer_type)


def saved_dtype(config: Fields) -> str:
    return str(config.get("dtype", str, config.get("torch_dtype", str, "float32")))


def read_activation(config: Fields, field: str) -> Activation:
    name = config.get(field, str, "silu")
    if name not in _ACTIVATIONS:
        raise config.error(field, f"is {name!r}; supported: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]
