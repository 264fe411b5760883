"""The real model, through the official client."""

import numpy as np
import pytest
import torch

from tests.support.checkpoints import REAL_MODEL, oracle_logprobs


@pytest.mark.parametrize(
    "question",
    ["What is the capital of France?", "Write 'hello' in Chinese and Japanese, with emoji 🙂.", "Explain tides."],
)
def test_streamed_greedy_chat(client, oracle, question):
    model, tokenizer = oracle
    messages = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
    tokens = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=40)[0].tolist()
    rows, reply = oracle_logprobs(model, tokens)[len(prompt) - 1 : -1], tokens[len(prompt) :]

    *chunks, last = client.chat.completions.create(
        model=REAL_MODEL,
        messages=messages,
        temperature=0,
        max_tokens=40,
        logprobs=True,
        top_logprobs=5,
        stream=True,
        stream_options={"include_usage": True},
    )
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(choice.delta.content or "" for choice in choices) == tokenizer.decode(
        reply, skip_special_tokens=True
    )
    assert choices[-1].finish_reason == ("stop" if reply[-1] == tokenizer.eos_token_id else "length")
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (len(prompt), len(reply))

    entries = [entry for choice in choices for entry in choice.logprobs.content]
    np.testing.assert_allclose([entry.logprob for entry in entries], rows[range(len(reply)), reply], atol=1e-3)
    best = [[other.logprob for other in entry.top_logprobs] for entry in entries]
    np.testing.assert_allclose(best, np.sort(rows)[:, :-6:-1], atol=1e-3)
    assert b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace") == tokenizer.decode(reply)


def test_prompt_logprobs_over_a_long_text(client, oracle):
    model, tokenizer = oracle
    text = " ".join(f"On day {day} the river rose by {day * 7 % 11} cm." for day in range(25))
    tokens = tokenizer(text).input_ids
    reply = client.completions.create(model=REAL_MODEL, prompt=text, max_tokens=0, echo=True, logprobs=0)
    expected = oracle_logprobs(model, tokens)[range(len(tokens) - 1), tokens[1:]]
    np.testing.assert_allclose(reply.choices[0].logprobs.token_logprobs[1:], expected, atol=1e-3)


def test_the_model_is_listed(client):
    assert [model.id for model in client.models.list()] == [REAL_MODEL]
    assert client.models.retrieve(REAL_MODEL).max_model_len == 8192
