"""Random checkpoints in the shapes of real models, made quickly, with no download, no framework and no disk."""

import json
import math
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import ml_dtypes
import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from slotserve.backends.machine import host
from slotserve.server.bench.workloads import Workload, make_prompts

from .tiny_model import TEMPLATE

Config = dict[str, Any]
Tensors = dict[str, tuple[int, ...]]  # shapes, by name

_SIZES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim"
_POOL = 2**22  # random values. Each tensor is made of runs of them, from random places
_SPARE_BYTES = 2**30


def _llama(*sizes: int) -> Config:
    common = {"model_type": "llama", "dtype": "bfloat16", "max_position_embeddings": 40960}
    return common | dict(zip(_SIZES.split(), sizes, strict=True))


def _qwen3_moe(dense: Config, experts: int, per_token: int, inner: int) -> Config:
    sizes = {"num_experts": experts, "num_experts_per_tok": per_token, "moe_intermediate_size": inner}
    return dense | sizes | {"model_type": "qwen3_moe", "norm_topk_prob": True}


def _qwen3_5(dense: Config, heads: int) -> Config:
    sizes = {"linear_num_key_heads": heads, "linear_num_value_heads": heads}
    return dense | sizes | {"model_type": "qwen3_5_text", "tie_word_embeddings": True}


SHAPES = {
    "135m": _llama(49152, 576, 1536, 30, 9, 3, 64) | {"tie_word_embeddings": True},  # SmolLM2
    "8b": _llama(128256, 4096, 14336, 32, 32, 8, 128),  # Llama 3.1
    "30b-a3b": _qwen3_moe(_llama(151936, 2048, 6144, 48, 32, 4, 128), 128, 8, 768),  # Qwen3
    "2b-a0.9b": _qwen3_moe(_llama(151936, 2048, 6144, 16, 16, 4, 128), 32, 8, 512) | {"tie_word_embeddings": True},
    "0.8b-hybrid": _qwen3_5(_llama(248320, 1024, 3584, 24, 8, 2, 256), 16),  # Qwen3.5
}


def shrunk(config: Config) -> Config:
    """A model of the same family that is small enough for any CPU."""
    dense = _llama(1024, 32, 32, 1, 2, 1, 16) | {"max_position_embeddings": 512}
    return _qwen3_moe(dense, 4, 2, 16) if "num_experts" in config else dense


def weight_count(config: Config) -> int:
    return sum(math.prod(shape) for shard in _shards(config) for shape in shard.values())


@contextmanager
def random_checkpoint(config: Config) -> Iterator[Path]:
    """A model's folder. Its weights are links to files in memory, which end with this process however it ends."""
    shards = _shards(config)
    size = 2 * weight_count(config)
    if size + _SPARE_BYTES > host.free_memory():
        raise MemoryError(f"the weights take {size / 1e9:.0f} GB of memory, and {host.free_memory() / 1e9:.0f} is free")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        names = [f"{index}.safetensors" for index in range(len(shards))]
        files = [stack.enter_context(os.fdopen(os.memfd_create(name), "wb")) for name in names]
        with ThreadPoolExecutor(host.usable_cores()) as pool:
            list(pool.map(_write, files, shards, range(len(shards))))
        for name, file in zip(names, files, strict=True):
            (folder / name).symlink_to(f"/proc/{os.getpid()}/fd/{file.fileno()}")
        places = {tensor: name for name, shard in zip(names, shards, strict=True) for tensor in shard}
        for name, content in {
            "config.json": config,
            "model.safetensors.index.json": {"weight_map": places},
            "tokenizer_config.json": {"eos_token": "<|end|>", "chat_template": TEMPLATE},
            "tokenizer.json": _tokenizer(config["vocab_size"]),
        }.items():
            (folder / name).write_text(json.dumps(content))
        yield folder


def _shards(config: Config) -> list[Tensors]:
    """One for the two ends of the model, and one for each layer."""
    vocabulary = (config["vocab_size"], config["hidden_size"])
    ends: Tensors = {"model.embed_tokens.weight": vocabulary, "model.norm.weight": vocabulary[1:]}
    if not config.get("tie_word_embeddings"):
        ends["lm_head.weight"] = vocabulary
    layers = range(config["num_hidden_layers"])
    return [ends, *({f"model.layers.{i}.{name}": shape for name, shape in _layer(config, i).items()} for i in layers)]


def _layer(config: Config, index: int) -> Tensors:
    hidden, head = config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    tensors: Tensors = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
    }
    mlps = {"mlp": config["intermediate_size"]}
    if experts := config.get("num_experts"):
        tensors |= {"self_attn.q_norm": (head,), "self_attn.k_norm": (head,), "mlp.gate": (experts, hidden)}
        mlps = {f"mlp.experts.{expert}": config["moe_intermediate_size"] for expert in range(experts)}
    for mlp, inner in mlps.items():
        tensors |= {f"{mlp}.{name}_proj": (inner, hidden) for name in ("gate", "up")}
        tensors[f"{mlp}.down_proj"] = (hidden, inner)
    if is_hybrid := "linear_num_key_heads" in config:  # its queries come with gates
        tensors |= {"self_attn.q_proj": (2 * queries, hidden), "self_attn.q_norm": (head,), "self_attn.k_norm": (head,)}
    tensors = {f"{name}.weight": shape for name, shape in tensors.items()}
    if is_hybrid and (index + 1) % 4:
        return {name: shape for name, shape in tensors.items() if "self_attn" not in name} | _delta_net(config)
    return tensors


def _delta_net(config: Config) -> Tensors:
    hidden, heads, size = config["hidden_size"], config["linear_num_value_heads"], 128
    mixed = (2 * config["linear_num_key_heads"] + heads) * size
    outputs = {"qkv": mixed, "z": heads * size, "a": heads, "b": heads}
    tensors: Tensors = {f"in_proj_{name}.weight": (count, hidden) for name, count in outputs.items()}
    tensors |= {"conv1d.weight": (mixed, 1, 4), "A_log": (heads,), "dt_bias": (heads,), "norm.weight": (size,)}
    tensors["out_proj.weight"] = (hidden, heads * size)
    return {f"linear_attn.{name}": shape for name, shape in tensors.items()}


def _write(file: BinaryIO, tensors: Tensors, seed: int) -> None:
    """Writes safetensors by hand, since the library would first want every tensor in memory."""
    header = {}
    end = 0
    for name, shape in tensors.items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * math.prod(shape)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    rng = np.random.default_rng(seed)
    for name, shape in tensors.items():
        if len(shape) == 1:
            file.write(np.ones(shape, ml_dtypes.bfloat16).tobytes())
            continue
        # Large embeddings keep tokens unlike each other in every layer, so that they spread over the experts.
        pool = _pool(8.0 if "embed_tokens" in name else 0.02)
        for left in range(math.prod(shape), 0, -_POOL // 2):
            file.write(pool[rng.integers(_POOL // 2) :][: min(left, _POOL // 2)].data)
    file.flush()


@cache
def _pool(deviation: float) -> np.ndarray:
    return np.random.default_rng(0).normal(0, deviation, _POOL).astype(ml_dtypes.bfloat16).view(np.uint16)


def _tokenizer(size: int) -> dict[str, Any]:
    """Each of the workloads' words is one token. Made-up words fill the rest, so every token has text to stream."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=["<|start|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    [messages] = make_prompts(Workload("words", 1, 1, prompt_tokens=10_000, output_tokens=1), seed=0)
    tokenizer.train_from_iterator([messages[-1]["content"], "system\nuser\nassistant"], trainer)
    saved: dict[str, Any] = json.loads(tokenizer.to_str())
    words = saved["model"]["vocab"]
    words.update({f"Ġw{token}": token for token in range(len(words), size)})
    return saved
