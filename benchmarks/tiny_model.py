"""A two-layer Llama with random weights and its own tokenizer, made without a download or a framework."""

import json
from pathlib import Path
from string import ascii_lowercase

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

HIDDEN, LAYERS = 32, 2
TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def save_tiny_model(folder: Path) -> None:
    tokenizer = _tokenizer()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|end|>", "chat_template": TEMPLATE}))
    config = {
        "model_type": "llama",
        "vocab_size": tokenizer.get_vocab_size(),
        "hidden_size": HIDDEN,
        "intermediate_size": HIDDEN,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 2,
        "max_position_embeddings": 1024,
    }
    (folder / "config.json").write_text(json.dumps(config))

    shapes = dict.fromkeys(("model.embed_tokens", "lm_head"), (tokenizer.get_vocab_size(), HIDDEN))
    norms = ["model.norm"]
    for layer in (f"model.layers.{index}" for index in range(LAYERS)):
        shapes |= {f"{layer}.self_attn.{name}_proj": (HIDDEN, HIDDEN) for name in "qkvo"}
        shapes |= {f"{layer}.mlp.{name}_proj": (HIDDEN, HIDDEN) for name in ("gate", "up", "down")}
        norms += [f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
    rng = np.random.default_rng(0)
    # Large enough that a reply depends on every cached key and value.
    weights = {name: rng.normal(0, 0.3, shape) for name, shape in shapes.items()} | dict.fromkeys(
        norms, np.ones(HIDDEN)
    )
    save_file({f"{name}.weight": one.astype(np.float32) for name, one in weights.items()}, folder / "model.safetensors")


def _tokenizer() -> Tokenizer:
    """Every byte, so that replies hold broken characters, and every word of one or two letters."""
    merges = [("Ġ", first) for first in ascii_lowercase]
    merges += [(f"Ġ{first}", second) for first in ascii_lowercase for second in ascii_lowercase]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|start|>", "<|end|>"])
    return tokenizer
