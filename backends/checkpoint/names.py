"""One name for each tensor, however the model was saved."""

# A model's tensors are nested differently when it is saved alone, under a head, or inside a multimodal one.
_NESTINGS = {
    "language_model.model.blocks.": "model.layers.",  # Kimi K2.5, when transformers saves it again
    "language_model.": "",
    "model.language_model.": "model.",
    "model.text_model.": "model.",
    "backbone.": "model.",
    "bert.": "",
    "distilbert.": "",
    "roberta.": "",
    "mpnet.": "",
}
# How names begin in a decoder that was saved without its head.
_BARE = ("layers.", "embed_tokens", "embeddings.weight", "per_layer_", "norm.", "norm_f.", "embedding_norm.")

# By `model_type`: transformers' own names, which it saves with `save_original_format=False`, and those of the releases.
_NUMBERED = {".gate_proj": ".w1", ".down_proj": ".w2", ".up_proj": ".w3"}
_MIXTRAL = {".mlp.": ".block_sparse_moe.", **_NUMBERED}
_RELEASED = {
    "mixtral": _MIXTRAL,
    "minimax_m2": _MIXTRAL,
    "lfm2_moe": _NUMBERED,
    "ernie4_5_moe": {".gate.moe_statics.": ".moe_statics."},
}


def plain_name(name: str, family: str = "") -> str:
    for nested, plain in _NESTINGS.items():
        if name.startswith(nested):
            name = plain + name.removeprefix(nested)
            break
    for own, released in _RELEASED.get(family, {}).items():
        name = name.replace(own, released)
    return f"model.{name}" if name.startswith(_BARE) else name
