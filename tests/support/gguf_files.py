"""Writes GGUF files from tiny checkpoints, with the `gguf` package's writer, names and quantizers."""

import json
import math
import re

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from safetensors.numpy import load_file

ARCHITECTURES = {
    "mistral": "llama",
    "mixtral": "llama",
    "qwen3_moe": "qwen3moe",
    "gemma3_text": "gemma3",
    "glm": "chatglm",
    "olmo3": "olmo2",
}
_INTERLEAVED = ("llama", "smollm3", "granite")
_WITH_WINDOWS = ("gemma3", "phi3", "olmo2", "exaone4")  # the converter drops any other's
_KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "moe_intermediate_size": "expert_feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "num_experts": "expert_count",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
# Where the float16 scales lie in a block, for the types that `gguf` reads and cannot write.
_SCALES_AT = {Type.Q2_K: (80, 82), Type.Q3_K: (108,), Type.Q4_K: (0, 2), Type.Q5_K: (0, 2), Type.Q6_K: (208,)}
_SCALES_AT |= {Type.IQ4_NL: (0,), Type.IQ4_XS: (0,)}


def converted(folder):
    """A checkpoint's metadata and tensors, as llama.cpp's converter stores them."""
    config = json.loads((folder / "config.json").read_text())
    config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    architecture = ARCHITECTURES.get(config["model_type"], config["model_type"])
    keys = {key: config[name] for name, key in _KEYS.items() if config.get(name) is not None}
    tensors = _tensors(folder, config, architecture)
    _add_rope(keys, tensors, config)
    if architecture in _WITH_WINDOWS and config.get("sliding_window"):
        keys["attention.sliding_window"] = config["sliding_window"]
        if architecture in ("olmo2", "exaone4"):
            keys["attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in config["layer_types"]]
    metadata = {"general.architecture": architecture} | {f"{architecture}.{key}": keys[key] for key in keys}
    return metadata | (vocabulary_of(folder) if (folder / "tokenizer.json").exists() else {}), tensors


def vocabulary_of(folder, pre="gpt-2"):
    """The metadata for a byte-level tokenizer."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    ids = tokenizer["model"]["vocab"]
    types = {token["content"]: 3 if token["special"] else 4 for token in tokenizer["added_tokens"]}
    tokens = sorted(ids, key=ids.get)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [types.get(token, 1) for token in tokens],
        "tokenizer.ggml.merges": [m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]],
        "tokenizer.ggml.eos_token_id": ids[settings["eos_token"]],
        "tokenizer.chat_template": settings["chat_template"],
    }


def write(path, metadata, tensors=None, *, per_part=0):
    """A tensor is an array, or its bytes and their type. A value of None is left out. Returns the first file."""
    metadata = {key: value for key, value in metadata.items() if value is not None}
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture", "llama"), split_max_tensors=per_part)
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in (tensors or {}).items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    first = writer.format_shard_names(path)[0]
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return first


def quantized(weights, kind, rng):
    """The bytes and the type. Where `gguf` has no quantizer, they are random blocks of weights of a like size."""
    if kind not in _SCALES_AT:
        return gguf.quantize(weights, kind), kind
    length, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(256, size=(weights.size // length, size), dtype=np.uint8)

    def set_scales(size):
        for place in _SCALES_AT[kind]:
            scales = rng.uniform(0.5, 1, (len(blocks), 1)) * rng.choice([-size, size], (len(blocks), 1))
            blocks[:, place : place + 2] = scales.astype(np.float16).view(np.uint8)

    set_scales(1)
    set_scales(weights.std() / gguf.dequantize(blocks, kind).std())
    return blocks.reshape(*weights.shape[:-1], -1), kind


def _tensors(folder, config, architecture):
    number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, config["num_hidden_layers"])
    tensors, experts = {}, {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if architecture in _INTERLEAVED and re.search(r"\.[qk]_proj\.", name):
            halves = tensor.reshape(-1, 2, config["head_dim"] // 2, *tensor.shape[1:])
            tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
        if architecture == "gemma3" and name.endswith("norm.weight"):
            tensor = tensor + 1
        if match := re.fullmatch(r"(.*\.experts)\.(\d+)(\..*)", name):
            stack = re.sub(r"model\.(.*)block_sparse_moe", r"\1feed_forward", match[1]) + match[3]
            experts.setdefault(stack, {})[int(match[2])] = tensor
        else:
            tensors[name] = tensor
    tensors |= {name: np.stack([stack[index] for index in sorted(stack)]) for name, stack in experts.items()}
    return {names.get_name(name, (".weight", ".bias")): tensor for name, tensor in tensors.items()}


def _add_rope(keys, tensors, config):
    ropes = config.get("rope_parameters") or {"rope_theta": config["rope_theta"]}
    rope = ropes.get("full_attention", ropes)
    rotated = int(config["head_dim"] * rope.get("partial_rotary_factor", 1))
    keys |= {"rope.freq_base": float(rope["rope_theta"]), "rope.dimension_count": rotated}
    if "sliding_attention" in ropes:
        keys["rope.freq_base_swa"] = float(ropes["sliding_attention"]["rope_theta"])
    kind, original = rope.get("rope_type"), rope.get("original_max_position_embeddings")
    if kind in ("linear", "yarn"):
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": rope["factor"]}
    if kind in ("yarn", "longrope"):
        keys["rope.scaling.original_context_length"] = original
    if kind == "longrope":
        stretch = config["max_position_embeddings"] / original
        keys["rope.scaling.attn_factor"] = math.sqrt(1 + math.log(stretch, original))
        tensors |= {f"rope_factors_{each}.weight": np.float32(rope[f"{each}_factor"]) for each in ("short", "long")}
    if kind == "llama3":
        turns = original * rope["rope_theta"] ** (-np.arange(0, rotated, 2) / rotated) / math.tau
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        tensors["rope_freqs.weight"] = np.float32(1 / (kept + (1 - kept) / rope["factor"]))
