"""What is particular to models with recurrent layers. `FAMILIES` gives them the tests that all families have."""

import asyncio
import json
import math
import random
from dataclasses import replace

import numpy as np
import pytest

from slotserve.backends import CheckpointError, LoadConfig, Speculation, StartupError
from slotserve.backends.cpu.backend import CpuBackend
from slotserve.backends.model.families import read_architecture
from slotserve.backends.runtime.sizing import CacheRoom, beside_states, plan_states
from slotserve.sampling import SamplingParams
from slotserve.server.engine import Job
from slotserve.server.engine.beams import search_beams
from tests.support.agreement import assert_matches_transformers
from tests.support.checkpoints import FAMILIES, edit_json, save_tiny
from tests.support.contract import assert_contract
from tests.support.device import RunningAhead
from tests.support.engines import complete, cpu, generate, running_engine


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3_5")
    return folder, save_tiny(folder, "qwen3_5_text", **FAMILIES["qwen3_5_text"], max_position_embeddings=8192)


def text(length, seed):
    return random.Random(seed).choices(range(200), k=length)


async def test_the_contract(qwen):
    await assert_contract(cpu(), qwen[0], max_model_len=512, speculation=CpuBackend.default_speculation)


async def test_a_long_chats_second_turn_comes_from_the_cache_and_no_bit_changes(qwen):
    prompt, params = text(4000, 0), {"max_tokens": 70, "seed": 3, "logprobs": 3}
    async with running_engine(cpu(), qwen[0], kv_cache_tokens=16384) as engine:
        reply = (await generate(engine, prompt, **params)).tokens
        verbatim, rewritten = prompt + reply + text(40, 1), prompt[:-4] + reply[30:] + text(40, 2)
        for turn, cached in ((verbatim, 4064), (rewritten, 3968), (prompt[:3900] + text(50, 3), 3872)):
            warm = await generate(engine, turn, **params)
            cold = await complete(engine, Job(turn, SamplingParams(**params), cache_salt=str(cached)))
            assert (warm.cached_tokens, cold.cached_tokens) == (cached, 0)
            assert (warm.tokens, warm.logprobs) == (cold.tokens, cold.logprobs)


async def test_two_steps_in_flight_change_no_bit(qwen):
    async def answers(backend):
        async with running_engine(backend, qwen[0], max_model_len=256, max_num_seqs=3) as engine:
            jobs = [generate(engine, text(60, 0) + text(9 * n, n), max_tokens=50, seed=n, logprobs=2) for n in range(6)]
            return [(output.tokens, output.logprobs) for output in await asyncio.gather(*jobs)]

    ahead = RunningAhead()
    assert await answers(ahead) == await answers(cpu())
    assert ahead.pending > 200


async def test_it_embeds_as_transformers_does(qwen):
    import torch

    (folder, oracle), prompt = qwen, text(130, 0)
    state = oracle.model(torch.tensor([prompt])).last_hidden_state[0, -1]
    async with running_engine(cpu(), folder, task="embed", max_model_len=256) as engine:
        for cached in (0, 96):
            output = await generate(engine, prompt, max_tokens=0)
            np.testing.assert_allclose(output.vector, state / state.norm(), atol=1e-4)
            assert output.cached_tokens == cached


async def test_choices_and_beams(qwen):
    import torch

    folder, oracle = qwen
    job = Job(text(45, 0), SamplingParams(max_tokens=24, seed=1, logprobs=0))
    async with running_engine(cpu(), folder, max_model_len=128) as engine:
        choices = [replace(job, choice=choice) for choice in range(3)]
        forked = await asyncio.gather(*(complete(engine, replace(each, shared_tokens=44)) for each in choices))
        alone = [await complete(engine, replace(each, cache_salt=f"{each.choice}")) for each in choices]
        with search_beams(engine, [replace(job, params=SamplingParams(max_tokens=24))], 3, 1.0) as stream:
            beams = [output.tokens async for outputs in stream for output in outputs]
    assert [output.cached_tokens for output in forked] == [0, 44, 44]
    assert [(output.tokens, output.logprobs) for output in forked] == [(each.tokens, each.logprobs) for each in alone]
    expected = oracle.generate(torch.tensor([job.prompt]), num_beams=3, num_return_sequences=3, max_new_tokens=24)
    assert beams == expected[:, 45:].tolist()


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
async def test_qwen3_5_as_it_is_released(tmp_path, family):
    """Inside a multimodal model, with stacked experts and the layer that predicts further tokens."""
    import torch
    import transformers
    from safetensors.torch import save_file

    oracle = save_tiny(tmp_path / "text", f"{family}_text", **FAMILIES[f"{family}_text"])
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 72}
    tied = oracle.config.tie_word_embeddings
    config = transformers.AutoConfig.for_model(
        family, text_config=oracle.config.to_dict(), vision_config=vision, tie_word_embeddings=tied
    )
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(oracle.model.state_dict())
    whole.lm_head.load_state_dict(oracle.lm_head.state_dict())
    config.save_pretrained(tmp_path)
    tensors = {name: tensor for name, tensor in whole.state_dict().items() if not (tied and "lm_head" in name)}
    assert "model.language_model.layers.0.linear_attn.in_proj_qkv.weight" in tensors
    save_file({**tensors, "mtp.fc.weight": torch.ones(72, 144)}, tmp_path / "model.safetensors")
    await assert_matches_transformers(cpu(), tmp_path, oracle, lengths=[50])


@pytest.mark.parametrize(
    ("limit", "layout"),
    [
        ((0.3, 0.9), {"hybrid_override_pattern": "ME*-M", "time_step_limit": [0.3, 0.9], "attention_head_dim": 12}),
        ((0.0, math.inf), {"hybrid_override_pattern": "ME*-M", "time_step_limit": [0.0, math.inf], "head_dim": 12}),
        (
            (0.0, math.inf),
            {
                "layers_block_type": ["mamba", "moe", "attention", "mlp", "mamba"],
                "time_step_limit": [0, 1e308],
                "head_dim": 12,
            },
        ),
    ],
)
async def test_nemotron_in_the_layouts_of_its_releases(tmp_path, limit, layout):
    changes = {"moe_latent_size": None, "mlp_bias": True, "use_bias": False, "time_step_limit": limit}
    oracle = save_tiny(tmp_path, "nemotron_h", **FAMILIES["nemotron_h"] | changes)
    edit_json(tmp_path / "config.json", remove=["layers_block_type", "layer_types", "head_dim"], **layout)
    await assert_matches_transformers(cpu(), tmp_path, oracle, lengths=[50])


async def test_lfm2_in_the_layout_of_its_first_release(tmp_path):
    oracle = save_tiny(tmp_path, "lfm2", **FAMILIES["lfm2"], tie_word_embeddings=False)
    newer = ["layer_types", "intermediate_size", "tie_word_embeddings", "rope_parameters"]
    edit_json(tmp_path / "config.json", remove=newer, full_attn_idxs=[1], block_ff_dim=100, tie_embedding=False)
    await assert_matches_transformers(cpu(), tmp_path, oracle, lengths=[50])


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"layer_types": ["linear_attention"] * 3}, "no layer with attention"),
        ({"layer_types": ["conv", "full_attention", "conv"]}, "layer_types has 'conv'"),
        ({"linear_conv_kernel_dim": 33}, "linear_conv_kernel_dim is 33"),
        ({"linear_num_value_heads": 9}, "linear_num_key_heads is 6, which does not divide"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type is 'sigmoid'"),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "M*X"}, "hybrid_override_pattern has 'X'"),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "M*", "time_step_limit": [2, 1]}, "time_step_limit"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_its_field(qwen, tmp_path, change, problem):
    (tmp_path / "config.json").write_text(json.dumps(json.loads((qwen[0] / "config.json").read_text()) | change))
    with pytest.raises(CheckpointError, match=problem):
        read_architecture(tmp_path)


async def test_what_a_state_cannot_do_is_refused_before_the_weights_are_read(qwen, tmp_path):
    folder, _ = qwen
    save_tiny(tmp_path, "llama")
    for config, problem in (
        (LoadConfig(model=folder, speculation=Speculation("ngram")), "--speculative does not apply"),
        (LoadConfig(model=folder, attention_window=64), "--attention-window does not apply"),
        (LoadConfig(model=tmp_path, speculation=Speculation("draft", folder)), "a draft model cannot have recurrent"),
    ):
        backend = cpu()
        with pytest.raises(StartupError, match=problem):
            await backend.check_config(config)
        await backend.close()


@pytest.mark.parametrize(
    ("asked", "fitting", "expected"),
    [(None, 10_000, (256, 64)), (None, 300, (149, 64)), (None, 100, (49, 24)), (40, 100, (80, 40)), (1, 999, (32, 1))],
)
def test_states_take_a_bounded_part_of_the_cache(asked, fitting, expected):
    rooms = [CacheRoom(2**40, (10, 0)), CacheRoom(2 * fitting * 1000, (10, 1000))]  # one stage has no recurrent layer
    states, sequences = plan_states(LoadConfig(model=None, max_num_seqs=asked), asked or 64, rooms, 0.5)
    assert (states, sequences) == expected
    assert beside_states(rooms[1], states, 0.5) == (2 * (fitting - states) * 1000, (10,))


def test_sequences_whose_states_do_not_fit_are_refused():
    with pytest.raises(StartupError, match=r"states of 50 sequence.* need 101 MiB, and the cache has 100"):
        plan_states(LoadConfig(model=None, max_num_seqs=50), 50, [CacheRoom(100 * 2**20, (1, 2**20))], 1)
