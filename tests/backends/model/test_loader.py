"""Every tensor in a model's body must be declared by one of its parts."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from slotserve.backends import CheckpointError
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
        "model.rotary_emb.inv_freq",
        "lm_head.weight",
        "model.layers.2.eh_proj.weight",
        "model.layers.10.eh_proj.weight",
        "mtp.norm.weight",
    ]
    plain = await reply_with(tmp_path / "plain", tie_word_embeddings=True)
    assert await reply_with(tmp_path / "more", *extra, tie_word_embeddings=True) == plain
