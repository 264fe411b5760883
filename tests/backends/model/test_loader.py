"""What the loader refuses and skips, and the memory that it takes."""

import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from slotserve.backends import CheckpointError
from slotserve.backends.checkpoint.weights import open_file
from slotserve.backends.model import Loader, Routing
from slotserve.backends.model.layers import RouterSpec, SparseMlp
from slotserve.backends.model.reference import NumpyOps
from tests.support.engines import cpu, generate, running_engine
from tests.support.plain import save_plain


async def reply_with(folder, *extra, **overrides):
    file = save_plain(folder, **overrides) / "model.safetensors"
    save_file(load_file(file) | {name: np.ones(72, np.float32) for name in extra}, file)
    async with running_engine(cpu(), folder, kv_cache_tokens=64) as engine:
        return await generate(engine, [5, 6, 7], max_tokens=2, seed=0, logprobs=1)


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.1.self_attn.q_proj.bias",
        "model.layers.0.self_attn.sinks",
        "model.layers.1.post_feedforward_layernorm.weight",
        "model.norm.bias",
        "model.embed_positions.weight",
        "lm_head.bias",
    ],
)
async def test_a_tensor_that_nobody_declared_is_refused(tmp_path, name):
    with pytest.raises(CheckpointError, match=f"model.safetensors: tensor {name} is no part of the model"):
        await reply_with(tmp_path, name)


async def test_buffers_copies_and_other_models_tensors_change_nothing(tmp_path):
    extra = [
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        "model.layers.0.self_attn.rotary_emb.cos_cached",
        "model.layers.0.self_attn.rotary_emb.sin_cached",
        "model.layers.1.mlp.down_proj._extra_state",
        "model.rotary_emb.inv_freq",
        "model.rotary_emb.original_inv_freq",
        "lm_head.weight",
        "model.layers.2.eh_proj.weight",
        "model.layers.10.eh_proj.weight",
        "mtp.norm.weight",
        "model.mm_projector.0.weight",
        "model.vision_tower.norm.weight",
        "model.image_newline",
    ]
    plain = await reply_with(tmp_path / "plain", tie_word_embeddings=True)
    assert await reply_with(tmp_path / "more", *extra, tie_word_embeddings=True) == plain


@pytest.mark.parametrize("change", [0, 0.01])
async def test_a_tied_head_that_is_no_copy_gets_a_warning(tmp_path, caplog, change):
    file = save_plain(tmp_path, tie_word_embeddings=True) / "model.safetensors"
    tensors = load_file(file)
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"] + change}, file)
    async with running_engine(cpu(), tmp_path, kv_cache_tokens=64):
        assert ("lm_head.weight differs" in caplog.text) == bool(change)


@pytest.mark.parametrize("last_dtype", [np.float16, np.float32])
def test_experts_are_stacked_exactly_and_with_no_second_copy(tmp_path, last_dtype):
    class Keeping(Loader):
        def place_experts(self, weights, activation):
            self.stacked = weights

    count, size = 16, 128
    values = np.random.default_rng(0).normal(size=(count, 3, size, size))
    experts = [each.astype(np.float16) for each in values[:-1]] + [values[-1].astype(last_dtype)]
    tensors = {
        f"layer.mlp.experts.{number}.{name}_proj.weight": matrix
        for number, expert in enumerate(experts)
        for name, matrix in zip(("gate", "up", "down"), expert, strict=True)
    }
    save_file(tensors, tmp_path / "file")
    routing = Routing(experts=count, per_token=2, normalise=True)
    router = RouterSpec(hidden_size=size, routing=routing)
    gate_up, down = SparseMlp(hidden_size=size, intermediate_size=size, activation="silu", router=router).expert_sites
    with open_file(tmp_path / "file") as weights:
        loader = Keeping(weights, NumpyOps(), 1, ())
        tracemalloc.start()
        try:
            loader.experts("layer", gate_up, down, "silu")
            held, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    stacked = np.concatenate([loader.stacked.gate_up, loader.stacked.down], axis=1)
    np.testing.assert_array_equal(stacked, np.stack(experts).reshape(count, -1, size))
    assert peak < 1.25 * held
