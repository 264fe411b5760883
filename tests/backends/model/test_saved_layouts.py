"""The other ways in which transformers saves a model, and configs whose fields it reads in its own way."""

import numpy as np
import pytest

from tests.support.agreement import assert_matches_transformers
from tests.support.checkpoints import FAMILIES, save_tiny
from tests.support.engines import cpu, generate, running_engine


async def assert_embeds_alike(folder, decoder):
    import torch

    prompt = list(range(5, 45))
    state = decoder(torch.tensor([prompt])).last_hidden_state[0, -1]
    async with running_engine(cpu(), folder, task="embed", max_model_len=64) as engine:
        output = await generate(engine, prompt, max_tokens=0)
    np.testing.assert_allclose(output.vector, state / state.norm(), atol=1e-4)


@pytest.mark.parametrize("family", ["mixtral", "minimax_m2", "lfm2_moe", "ernie4_5_moe", "nemotron_h", "gemma4_text"])
async def test_under_transformers_own_names_and_without_a_head(tmp_path, family):
    oracle = save_tiny(tmp_path / "released", family, **FAMILIES[family])
    oracle.save_pretrained(tmp_path / "own", save_original_format=False)
    await assert_matches_transformers(cpu(), tmp_path / "own", oracle, lengths=[30])
    oracle.model.save_pretrained(tmp_path / "bare")
    await assert_embeds_alike(tmp_path / "bare", oracle.model)


async def test_a_multimodal_model_without_a_head(tmp_path):
    import transformers

    oracle = save_tiny(tmp_path / "text", "qwen3_5_text", **FAMILIES["qwen3_5_text"])
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 72}
    config = transformers.AutoConfig.for_model("qwen3_5", text_config=oracle.config.to_dict(), vision_config=vision)
    whole = transformers.AutoModel.from_config(config)
    whole.language_model.load_state_dict(oracle.model.state_dict())
    whole.save_pretrained(tmp_path / "whole")
    await assert_embeds_alike(tmp_path / "whole", oracle.model)


@pytest.mark.filterwarnings("ignore:Initializing zero-element tensors")
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("nemotron_h", {"tie_word_embeddings": True, "attention_bias": True}),  # it heeds neither
        ("qwen3_next", {"num_experts": 0}),
        ("deepseek_v3", {"n_shared_experts": 0}),  # it saves their matrices, empty
    ],
)
async def test_an_odd_config(tmp_path, family, changes):
    oracle = save_tiny(tmp_path, family, **FAMILIES[family] | changes)
    await assert_matches_transformers(cpu(), tmp_path, oracle, lengths=[30])
