"""Encoders whose attention has options that the fused operator lacks."""

import pytest
import torch

from tests.support.encoders import save_encoder
from tests.support.engines import generate, running_engine

from .test_chips import Watched


@pytest.mark.parametrize(
    ("family", "lacking"),
    [("mpnet", "position biases"), ("modernbert", "a two-sided window"), ("gemma3_text", "a two-sided window")],
)
async def test_they_fall_back_to_the_portable_attention(npu, tmp_path, fallbacks, family, lacking):
    oracle, prompt = save_encoder(tmp_path, family, max_position_embeddings=66), list(range(5, 65))
    async with running_engine(Watched(npu), tmp_path, max_num_batched_tokens=66) as engine:
        output = await generate(engine, prompt)
    state = oracle(torch.tensor([prompt])).last_hidden_state[0].mean(0)
    torch.testing.assert_close(torch.tensor(output.vector), state / state.norm(), atol=1e-2, rtol=0)
    assert any(lacking in message for message in fallbacks())
