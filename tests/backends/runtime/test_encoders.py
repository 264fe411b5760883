"""Attention both ways, with windows and position biases, against transformers."""

import asyncio

import numpy as np
import pytest
import torch

from slotserve.backends import StartupError
from tests.support.checkpoints import edit_json
from tests.support.encoders import save_encoder
from tests.support.engines import cpu, generate, running_engine

# The longest passes a segment of the kernels, and two pieces of the padded plan.
PROMPTS = [np.random.default_rng(length).integers(2, 1000, length).tolist() for length in (1, 37, 150, 600)]


async def vectors(backend, folder, prompts=PROMPTS):
    async with running_engine(backend, folder, kv_cache_tokens=2048, max_num_batched_tokens=1024) as engine:
        return [output.vector for output in await asyncio.gather(*(generate(engine, each) for each in prompts))]


def expected(model, prompts=PROMPTS):
    means = [model(torch.tensor([prompt])).last_hidden_state[0].mean(0) for prompt in prompts]
    return [mean / mean.norm() for mean in means]


@pytest.mark.parametrize("family", ["mpnet", "modernbert", "gemma3_text"])
async def test_a_family_matches_transformers(tmp_path, backend, family):
    model = save_encoder(tmp_path, family)
    np.testing.assert_allclose(await vectors(backend(), tmp_path), expected(model), atol=1e-5)


@pytest.mark.parametrize("family", ["mpnet", "modernbert"])
async def test_the_batch_changes_no_bit_on_cpu(tmp_path, family):
    save_encoder(tmp_path, family)
    alone = [(await vectors(cpu(), tmp_path, [prompt]))[0] for prompt in PROMPTS]
    np.testing.assert_array_equal(await vectors(cpu(), tmp_path), alone)


async def test_modernbert_with_biases_and_its_first_config(tmp_path):
    older = {"global_rope_theta": 500.0, "local_rope_theta": 30.0, "global_attn_every_n_layers": 2}
    model = save_encoder(tmp_path, "modernbert", norm_bias=True, attention_bias=True, mlp_bias=True, **older)
    edit_json(tmp_path / "config.json", remove=["rope_parameters", "layer_types"], **older)
    np.testing.assert_allclose(await vectors(cpu(), tmp_path), expected(model), atol=1e-5)


async def test_a_gemma_that_attends_both_ways_cannot_generate(tmp_path):
    save_encoder(tmp_path, "gemma3_text")
    with pytest.raises(StartupError, match="cannot generate"):
        async with running_engine(cpu(), tmp_path, task="generate"):
            pass
