"""A GGUF's metadata, as the `config.json` that it was converted from."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import CheckpointError
from ..fields import Fields
from .families import family_of
from .tensors import read_tensors

Json = dict[str, Any]

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")

_MAX_COUNT = 4096  # of layers, heads, experts, or features in a head: lists are made of them before a tensor is read
_MAX_CONTEXT = 2**24
# Keys that would change what a model computes, in ways that we do not run.
_UNSUPPORTED = (
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "deepstack_mapping",
    "rope.dimension_sections",
    "rope.scaling.alpha",
    "rope.scaling.yarn_log_multiplier",
)
_BIASES = {
    "attention_bias": ("attn_q", "attn_qkv"),
    "attention_out_bias": ("attn_output",),
    "mlp_bias": ("ffn_down",),
    "use_bias": ("ffn_down",),
}
_POOLING = {0: None, 1: "mean", 2: "cls", 3: "lasttoken"}


def gguf_config(model: Path) -> Fields:
    converter = _Converter(model)
    return Fields(converter.header.path, converter.config())


class _Converter:
    def __init__(self, model: Path) -> None:
        self.header, self.tensors = read_tensors(model)
        self.family, self.keys = family_of(self.header.fields)
        # Layers that predict further tokens are counted, and not run.
        self.layers = self._count("block_count") - max(self.keys.get("nextn_predict_layers", int, 0), 0)

    def config(self) -> Json:
        keys, family = self.keys, self.family
        self._refuse_unsupported()
        if (embedding := self.tensors.get("token_embd.weight")) is None:
            raise CheckpointError(f"{self.header.path}: tensor token_embd.weight is missing")
        return {
            "model_type": family.model_type,
            "architectures": ["GgufForCausalLM"],
            "dtype": self._dtype(),
            "vocab_size": embedding.shape[0],
            "tie_word_embeddings": "output.weight" not in self.tensors,
            "num_hidden_layers": self.layers,
            "hidden_size": keys.count("embedding_length"),
            "intermediate_size": keys.count("feed_forward_length"),
            "max_position_embeddings": self._count("context_length", limit=_MAX_CONTEXT),
            "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
            "pooling_mode": _POOLING[keys.get("pooling_type", int, 0)],
            **{name: any(f"blk.0.{module}.bias" in self.tensors for module in each) for name, each in _BIASES.items()},
            **self._attention(),
            **self._windows(),
            **self._experts(),
            **{name: keys.number(key) for name, key in family.keys.items() if key in keys},
            **family.constants,
        }

    def _refuse_unsupported(self) -> None:
        keys = self.keys
        for key in _UNSUPPORTED:
            if keys.values.get(key) or keys.prefix + key in self.header.arrays:
                raise keys.error(key, "is not supported")
        if not keys.flag("attention.causal", True):
            raise keys.error("attention.causal", "is false, and a decoder that attends both ways is not supported")
        if keys.get("pooling_type", int, 0) not in _POOLING:
            raise keys.error("pooling_type", "asks for a reranker's head, which slotserve does not run")
        for key in ("feed_forward_length", "attention.head_count", "attention.head_count_kv"):
            if keys.prefix + key in self.header.arrays:
                raise keys.error(key, "has a value for each layer, which is not supported")

    def _dtype(self) -> str:
        """That of most of the weights. Quantized ones come from bfloat16 as a rule, and have its range."""
        sizes: Counter[str] = Counter()
        for tensor in self.tensors.values():
            sizes["bfloat16" if tensor.type.decoder else tensor.type.block.name] += tensor.nbytes
        return sizes.most_common(1)[0][0]

    def _attention(self) -> Json:
        keys = self.keys
        heads = self._count("attention.head_count")
        features_per_head = keys.count("embedding_length") // heads
        head_size = self._count("attention.key_length", features_per_head)
        rotated = self._count("rope.dimension_count", head_size, limit=head_size)
        theta = keys.number("rope.freq_base", 10_000)
        local_theta = keys.number("rope.freq_base_swa", self.family.local_rope_theta or theta)
        original_length = "rope.scaling.original_context_length"
        return {
            "num_attention_heads": heads,
            "num_key_value_heads": self._count("attention.head_count_kv", heads),
            "head_dim": head_size,
            # Gemma 3's, which no key holds. llama.cpp too knows the one size that differs by its layers.
            "query_pre_attn_scalar": features_per_head if self.layers == 62 else head_size,
            "partial_rotary_factor": (rotated + 0.5) / head_size,  # its product with the head's size is rounded down
            "original_max_position_embeddings": keys.count(original_length, keys.count("context_length")),
            "rope_parameters": {
                "full_attention": {"rope_theta": theta, **self._rope_scaling(rotated // 2)},
                "sliding_attention": {"rope_theta": local_theta},
            },
            "no_rope_layers": self._pattern("attention.rope_pattern"),
        }

    def _rope_scaling(self, pairs: int) -> Json:
        keys = self.keys
        kind = keys.get("rope.scaling.type", str, "linear")
        factor = keys.get("rope.scaling.factor", float, keys.get("rope.scale_linear", float, 0)) or 1
        magnitude = keys.number("rope.scaling.attn_factor", 1)
        every, short, long = ROPE_TENSORS
        if every in self.tensors:  # Llama 3's rule, worked out: longrope with the same factors at any length
            short = long = every
        if kind == "longrope" or short in self.tensors:
            if factor != 1:
                raise keys.error("rope.scaling.factor", f"is not supported together with tensor {short}")
            factors = {"short_factor": self._factors(short, pairs), "long_factor": self._factors(long, pairs)}
            return {"rope_type": "longrope", "attention_factor": magnitude, **factors}
        if kind == "yarn":
            if factor * keys.count("rope.scaling.original_context_length", keys.count("context_length")) > _MAX_CONTEXT:
                raise keys.error("rope.scaling.factor", f"stretches the context past {_MAX_CONTEXT} tokens")
            own = {
                name: keys.values.get(f"rope.scaling.yarn_{name}") for name in ("beta_fast", "beta_slow", "truncate")
            }
            stated = keys.values.get("rope.scaling.yarn_attn_factor", None if magnitude == 1 else magnitude)
            return {"rope_type": "yarn", "factor": factor, "attention_factor": stated, **own}
        if kind not in ("linear", "none"):
            raise keys.error("rope.scaling.type", f"is {kind[:80]!r}; supported: none, linear, yarn, longrope")
        return {"rope_type": "linear", "factor": factor if kind == "linear" else 1}

    def _factors(self, name: str, pairs: int) -> list[float]:
        if (tensor := self.tensors.get(name)) is None:
            raise CheckpointError(f"{self.header.path}: tensor {name} is missing")
        if tensor.shape != (pairs,):
            raise tensor.error(f"is {list(tensor.shape)}; the model's rope has {pairs} pairs")
        return list(tensor.view(0, pairs).astype(np.float32).tolist())

    def _windows(self) -> Json:
        if not self.keys.get("attention.sliding_window", int, 0):
            return {"sliding_window": None}
        key = "attention.sliding_window_pattern"
        slides = self._pattern(key)
        if slides is None:
            period = self.keys.get(key, int, self.family.window_period)
            slides = [not period or (layer + 1) % period != 0 for layer in range(self.layers)]
        return {
            "sliding_window": self.keys.count("attention.sliding_window"),
            "use_sliding_window": True,
            "layer_types": ["sliding_attention" if each else "full_attention" for each in slides],
        }

    def _experts(self) -> Json:
        keys = self.keys
        if not keys.get("expert_count", int, 0):
            return {}
        return {
            "num_local_experts": self._count("expert_count"),
            "num_experts_per_tok": keys.count("expert_used_count"),
            "moe_intermediate_size": keys.count("expert_feed_forward_length", keys.count("feed_forward_length")),
        }

    def _pattern(self, key: str) -> list[int] | None:
        """A 0 or a 1 for each layer, if the file has such an array."""
        if self.keys.prefix + key not in self.header.arrays:
            return None
        return [int(bool(flag)) for flag in self.header.array(self.keys.prefix + key, bool)[: self.layers]]

    def _count(self, key: str, *default: int, limit: int = _MAX_COUNT) -> int:
        if (count := self.keys.count(key, *default)) > limit:
            raise self.keys.error(key, f"is {count}, over the limit of {limit}")
        return count
