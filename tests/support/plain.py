"""A tiny random Llama with a tokenizer and a chat template, made without a download or a framework.

The release test's tokens were recorded on the default checkpoint, so its values must never change.
"""

import hashlib
import json
import math
from string import ascii_lowercase

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

# The ids are the real model's: three markers, then spare ones that `text_files_with` takes over.
MARKERS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *(f"<|spare_{index}|>" for index in range(6))]
END_ID = MARKERS.index("<|im_end|>")
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# No size is a multiple of a vector, a panel or a chunk, so that every kernel meets its ragged edge.
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "eos_token_id": END_ID,
}


def save_plain(folder, *, seed=0, **overrides):
    """Writes the checkpoint, with `overrides` in its config.json, and returns the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = _tokenizer()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {**CONFIG, "vocab_size": tokenizer.get_vocab_size(), **overrides}
    special = {"eos_token": MARKERS[END_ID]}
    _save_json(folder / "config.json", config)
    _save_json(folder / "special_tokens_map.json", special)
    _save_json(folder / "tokenizer_config.json", {**special, "chat_template": TEMPLATE})

    hidden, layers = config["hidden_size"], range(config["num_hidden_layers"])
    tables = ["model.embed_tokens"] if config["tie_word_embeddings"] else ["model.embed_tokens", "lm_head"]
    matrices = dict.fromkeys(tables, (config["vocab_size"], hidden)) | _projections(config)
    norms = [f"model.layers.{layer}.{place}_layernorm" for layer in layers for place in ("input", "post_attention")]
    weights = {f"{name}.weight": _noise(seed, name, shape) for name, shape in matrices.items()}
    weights |= {f"{name}.weight": 1 + _noise(seed, name, (hidden,)) for name in [*norms, "model.norm"]}
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def save_plain_adapter(folder, base, *, seed=0, r=4, **overrides):
    """Writes a LoRA adapter of every projection of the checkpoint in `base`, as peft does, and returns the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    projections = _projections(json.loads((base / "config.json").read_text()))
    targets = sorted({name.rpartition(".")[2] for name in projections})
    config = {"peft_type": "LORA", "r": r, "lora_alpha": 8, "target_modules": targets, **overrides}
    _save_json(folder / "adapter_config.json", config)
    shapes = {}
    for name, (outputs, inputs) in projections.items():
        shapes[f"base_model.model.{name}.lora_A.weight"] = (r, inputs)
        shapes[f"base_model.model.{name}.lora_B.weight"] = (outputs, r)
    save_file({name: _noise(seed, name, shape) for name, shape in shapes.items()}, folder / "adapter_model.safetensors")
    return folder


def _projections(config):
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    queries = config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    shapes = {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    layers = range(config["num_hidden_layers"])
    return {f"model.layers.{layer}.{name}": shape for layer in layers for name, shape in shapes.items()}


def _noise(seed, name, shape):
    """Uniform within a quarter of 0, and exact in any 16-bit float. It is a hash, since NumPy may change a stream."""
    stream = hashlib.shake_128(f"{seed} {name}".encode()).digest(math.prod(shape))
    return np.frombuffer(stream, np.int8).reshape(shape).astype(np.float32) / 512


def _tokenizer():
    """Every byte, so that replies hold broken characters, and a space before any one or two letters."""
    merges = [("Ġ", first) for first in ascii_lowercase]
    merges += [(f"Ġ{first}", second) for first in ascii_lowercase for second in ascii_lowercase]
    pieces = [*MARKERS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(MARKERS)
    return tokenizer


def _save_json(file, content):
    file.write_text(json.dumps(content, indent=1))
