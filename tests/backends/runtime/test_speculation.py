import asyncio
import json

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from slotserve.backends import Speculation, StartupError
from slotserve.backends.cpu.runner import ReplayRunner
from slotserve.backends.runtime.speculation.ngram import _after_best_match
from tests.support.checkpoints import FAMILIES, oracle_logprobs, save_tiny
from tests.support.engines import cpu, generate, running_engine
from tests.support.http import CHAT, serving

QUOTE = "Repeat this exactly: The old harbor master counted the boats at dawn, then wrote each name in a green book."
REQUESTS = [
    {"temperature": 0},
    {"temperature": 0.7, "top_p": 0.9, "seed": 1, "n": 2},
    {
        "temperature": 0.5,
        "seed": 2,
        "repetition_penalty": 1.05,
        "frequency_penalty": 0.1,
        "stop_token_ids": [30],
        "min_tokens": 5,
    },
    {"temperature": 0.3, "seed": 3, "structured_outputs": {"regex": "The old [a-z ]{5,30}, [a-z ]{5,30}"}},
]


def save_medusa(folder, outputs, size):
    """Heads whose residual blocks are small and random, and whose output layers are `outputs`."""
    rng, tensors = np.random.default_rng(0), {}
    for head, output in enumerate(outputs):
        tensors[f"{head}.0.linear.weight"] = rng.normal(0, 0.003, (size, size)).astype(np.float32)
        tensors[f"{head}.0.linear.bias"] = rng.normal(0, 0.01, size).astype(np.float32)
        tensors[f"{head}.1.weight"] = np.ascontiguousarray(output, np.float32)
    folder.mkdir()
    save_file(tensors, folder / "medusa_lm_head.safetensors")
    (folder / "config.json").write_text(json.dumps({"medusa_num_heads": len(outputs), "medusa_num_layers": 1}))
    return folder


def fitted_medusa(folder, model, tokens, first):
    """Three heads fitted by least squares to one text, so that they really do guess ahead."""
    hidden = model.model(torch.tensor([tokens])).last_hidden_state[0].numpy()[first - 1 :]
    outputs = []
    for ahead in (1, 2, 3):
        count = len(tokens) - first - ahead
        inverse, output = (
            np.linalg.pinv(hidden[:count]),
            np.zeros((model.config.vocab_size, hidden.shape[1]), np.float32),
        )
        np.add.at(output, tokens[first + ahead :], 30 * inverse.T)
        outputs.append(output)
    return save_medusa(folder, outputs, hidden.shape[1])


async def replies(model, speculative):
    body = {"messages": [{"role": "user", "content": QUOTE}], "max_tokens": 24, "logprobs": True, "top_logprobs": 2}
    async with serving(model, speculative=speculative, kv_cache_tokens=2048) as api:
        one_by_one = [await api.post(CHAT, **body, **request) for request in REQUESTS]
        return [reply["choices"] for reply in one_by_one], api.server.state.model.engine.stats.accepted_drafts


async def test_each_proposer_is_accepted_and_changes_no_bit_of_the_real_models_replies(real_model, oracle, tmp_path):
    model, tokenizer = oracle
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": QUOTE}], add_generation_prompt=True).input_ids
    text = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=24)[0].tolist()
    heads = fitted_medusa(tmp_path / "heads", model, text, len(prompt))
    plain, accepted = await replies(real_model, "off")
    assert accepted == 0
    for proposer in ("ngram", f"draft:{real_model}", f"medusa:{heads}"):
        speculated, accepted = await replies(real_model, proposer)
        assert speculated == plain, proposer
        assert accepted > 12, proposer


class Counted:
    def __init__(self, backend):
        self.steps, step = [], backend.step

        async def counting(batch, slots):
            self.steps.append(results := await step(batch, slots))
            return results

        backend.step, self.backend = counting, backend

    @property
    def accepted(self):
        return sum(max(len(result.tokens) - 1, 0) for results in self.steps for result in results)


@pytest.mark.parametrize("kind", ["ngram", "draft", "medusa"])
async def test_on_every_step_backend_with_windows_in_a_crowd_and_to_the_last_position(tmp_path, backend, kind):
    model = save_tiny(tmp_path / "model", "gemma3_text", **FAMILIES["gemma3_text"], max_position_embeddings=96)
    prompts = [[5, 6, 7] * 9, list(range(40)), [9]]

    async def run(speculation, counted):
        async with running_engine(
            counted.backend, tmp_path / "model", speculation=speculation, kv_cache_tokens=192, max_num_batched_tokens=24
        ) as engine:
            jobs = (
                generate(engine, prompt, max_tokens=96 - len(prompt), temperature=index / 9, seed=1, logprobs=0)
                for index, prompt in enumerate(prompts)
            )
            return await asyncio.gather(*jobs)

    plain = await run(None, Counted(backend()))
    path = {"ngram": None, "draft": tmp_path / "model"}.get(kind, tmp_path / "heads")
    if kind == "medusa":
        fitted_medusa(path, model, prompts[0] + plain[0].tokens, len(prompts[0]))
    speculated = await run(Speculation(kind, path), counted := Counted(backend()))
    assert counted.accepted > 5
    for prompt, ours, theirs in zip(prompts, speculated, plain, strict=True):
        assert ours.tokens == theirs.tokens
        rows = oracle_logprobs(model, prompt + ours.tokens)[len(prompt) - 1 : -1]
        np.testing.assert_allclose(
            [entry.logprob for entry in ours.logprobs], rows[range(len(rows)), ours.tokens], atol=5e-4
        )


async def test_a_draft_model_draws_the_same_noise(tmp_path):
    save_tiny(tmp_path, "llama")
    counted = Counted(cpu())
    async with running_engine(counted.backend, tmp_path, speculation=Speculation("draft", tmp_path, 4)) as engine:
        await generate(engine, [1], max_tokens=100, temperature=5.0, seed=0)
    assert counted.accepted > 70


async def test_drafts_shrink_when_they_miss_and_under_load(tmp_path, monkeypatch):
    save_tiny(tmp_path / "model", "llama")
    save_tiny(tmp_path / "stranger", "llama", seed=1, num_hidden_layers=1)

    forward, passes = ReplayRunner.forward, []
    monkeypatch.setattr(
        ReplayRunner, "forward", lambda self, batch: passes.append((self, batch)) or forward(self, batch)
    )

    async def rows_per_token(draft, streams):
        backend, speculation = cpu(), Speculation("draft", tmp_path / draft)
        async with running_engine(backend, tmp_path / "model", speculation=speculation) as engine:
            own = backend.loaded.runners[0]
            passes.clear()
            await asyncio.gather(*(generate(engine, [index], max_tokens=60, seed=index) for index in range(streams)))
        return np.mean([len(batch.tokens) / len(batch.slots) for runner, batch in passes if runner is own])

    assert await rows_per_token("model", 1) > 3
    assert await rows_per_token("stranger", 1) < 1.5
    assert await rows_per_token("model", 40) < 1.5


def test_ngram_prefers_the_longest_match_and_never_matches_across_a_token_boundary():
    assert _after_best_match(np.array([1, 2, 3, 9, 7, 2, 3, 8, 1, 2, 3], np.int32).tobytes()) == 3
    assert _after_best_match(np.array([256, 512, 0, 5, 1, 2], np.int32).tobytes()) == 0


async def test_a_draft_model_with_another_vocabulary_is_refused(tmp_path, tiny_model):
    save_tiny(tmp_path, "llama")
    with pytest.raises(StartupError, match="203 token ids"):
        async with running_engine(cpu(), tmp_path, speculation=Speculation("draft", tiny_model)):
            pass
