"""Tiny random encoders, with any of transformers' heads."""

from copy import deepcopy

SIZES = {
    "vocab_size": 1000,
    "hidden_size": 48,
    "num_attention_heads": 3,
    "num_hidden_layers": 2,
    "intermediate_size": 50,
    "max_position_embeddings": 700,
    "pad_token_id": 1,
}
ENCODERS = {
    "bert": {},
    "distilbert": {"hidden_dim": 50},
    "roberta": {"type_vocab_size": 1},
    "xlm-roberta": {},
    "mpnet": {},
    "modernbert": {"local_attention": 20, "num_hidden_layers": 3},
    "gemma3_text": {
        "use_bidirectional_attention": True,
        "sliding_window": 42,
        "layer_types": ["sliding_attention", "full_attention"],
        "num_key_value_heads": 1,
        "head_dim": 16,
    },
}


def save_encoder(folder, family, head="", **changes):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **deepcopy(SIZES | ENCODERS.get(family, {}) | changes))
    model = getattr(transformers, f"AutoModelFor{head}" if head else "AutoModel").from_config(config)
    for name, weight in model.requires_grad_(False).named_parameters():
        weight += torch.randn_like(weight) * (1 if "relative" in name else 0.15)  # the usual start would hide mistakes
    model.save_pretrained(folder)
    return model.eval()
