"""On a device, the masks of different grammars are computed together."""

import itertools
import re

import llguidance.numpy
import numpy as np
import pytest
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from slotserve.sampling import Grammar, NumpyArrays, Sampler, SamplingParams, SlotBuffer, batched_masks, following

from .test_costly_masks import Bytes, DeviceCopy

PATTERNS = [f"({letter}[0-9]{{{count}}})+" for count, letter in enumerate("abcde", 1)]
ROWS = np.arange(12)  # so two batches of five, and two masks left over


@pytest.fixture
def batches(monkeypatch):
    """The size of each batch so far. No mask takes any time."""
    sizes, fill = [], llguidance.numpy.fill_next_token_bitmask_par
    monkeypatch.setattr(
        llguidance.numpy, "fill_next_token_bitmask_par", lambda *args: sizes.append(len(args[1])) or fill(*args)
    )
    monkeypatch.setattr(following, "thread_time", lambda: 0)
    monkeypatch.setattr(batched_masks, "monotonic", lambda: 0)
    return sizes


def generate(arrays, steps):
    tokenizer, slots = LLTokenizer(TokenizerWrapper(Bytes())), SlotBuffer.allocate(len(ROWS), steps + 1)
    grammars = [Grammar("regex", each, LLMatcher(tokenizer, LLMatcher.grammar_from_regex(each))) for each in PATTERNS]
    for row in ROWS:
        slots.assign(row, SamplingParams(seed=int(row), logit_bias={0: -100}), [1])
    sampler = Sampler(arrays, slots)
    sampler.grammars.assign([], dict(zip(ROWS.tolist(), itertools.cycle(grammars))))
    for _ in range(steps):
        drawn = sampler.sample(np.zeros((len(ROWS), tokenizer.vocab_size), np.float32), ROWS, slots.length.copy())
        for row, token in zip(ROWS, drawn.tokens, strict=True):
            slots.append(row, token)
    return [bytes(row[1:].tolist()).decode() for row in slots.token_ids]


def test_batches_change_no_token(batches):
    expected = generate(NumpyArrays(), 60)
    assert all(re.fullmatch(pattern, text) for pattern, text in zip(itertools.cycle(PATTERNS), expected))
    assert batches == []
    assert generate(DeviceCopy(), 60) == expected
    assert batches == [5, 5] * 59  # a grammar's first mask is timed alone


def test_the_grammars_of_a_slow_batch_are_then_timed_alone(batches, monkeypatch):
    monkeypatch.setattr(batched_masks, "monotonic", itertools.count().__next__)
    generate(DeviceCopy(), 20)
    assert batches == [5]
