"""The check at load that a device's arrays sample as NumPy does."""

import logging
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...sampling import Arrays, NumpyArrays, Sampler, SamplingParams, SlotBuffer
from ...sampling.noise import draw_keys, token_hashes
from ...sampling.sampler import Drawn
from ..errors import one_line

logger = logging.getLogger(__name__)

_HISTORY = 6
_TOLERANCE = 1e-3


def passes_check(arrays: Arrays, vocab_size: int, name: str, fallback: str) -> bool:
    """Whether `arrays` sample as NumPy does. If not, a warning gives their `name` and says what happens instead."""
    if problem := find_problem(arrays, vocab_size):
        logger.warning("%s failed its check at load, so %s instead: %s", name, fallback, problem)
    return not problem


def find_problem(arrays: Arrays, vocab_size: int) -> str | None:
    """How `arrays` differ from NumPy's at this vocabulary size, or None if they do not."""
    expected = _trial(NumpyArrays(), vocab_size)
    try:
        return _hash_mismatch(arrays, vocab_size) or _draw_mismatch(_trial(arrays, vocab_size), expected)
    except Exception as error:  # vendors raise all kinds, and each means the same here
        return f"it raised {type(error).__name__}: {one_line(error)}"


def _hash_mismatch(arrays: Arrays, vocab_size: int) -> str | None:
    rows = np.arange(4)
    keys = draw_keys(rows, rows, rows)
    hashes = arrays.download(arrays.hashes(arrays.upload(keys), arrays.arange(vocab_size)[None, :]))
    same = np.allclose(hashes, token_hashes(keys, np.arange(vocab_size)[None, :]), rtol=1e-6, atol=0)
    return None if same else "its integer arithmetic is not exact"


def _trial(arrays: Arrays, vocab_size: int) -> list[Drawn]:
    """Two steps, with a row for each rule. The second step's penalties depend on the ids that the first one stored.

    Each row's tokens so far are its best ones, so that a penalty that does nothing changes the draw.
    """
    logits = np.random.default_rng(0).standard_normal((12, vocab_size), np.float32)
    logits[0, [vocab_size // 2, -1]] = 9  # a tie, which the lower id must win
    best = np.argsort(-logits, axis=1)[:, :_HISTORY]
    logits[2, best[2, 0]] += 3  # it wins unless each of its three repeats is penalized
    best[2, 1:3] = best[2, 0]
    settings: list[dict[str, Any]] = [
        {"temperature": 0},
        {"temperature": 0, "repetition_penalty": 9.0},
        {"temperature": 0, "frequency_penalty": 2.0},
        {"temperature": 0, "presence_penalty": 2.0},
        {"temperature": 0, "min_tokens": 9, "stop_token_ids": frozenset(best[4].tolist())},
        {"temperature": 0, "logit_bias": {vocab_size - 1: 50.0}},
        {"temperature": 3.0, "logprobs": 3},
        {"temperature": 3.0, "top_k": 3},
        {"temperature": 3.0, "min_p": 0.8},
        {"temperature": 3.0, "top_p": 0.01},
        {"temperature": 0.2, "top_p": 0.5, "logprobs": 1, "top_p_normalized_logprobs": True},
        {"temperature": 1.0},  # masked, as by a grammar
    ]
    allowed = np.arange(-(-vocab_size // 32) * 32) == (vocab_size // 2 | 31) % vocab_size  # a word's sign bit
    bits = np.packbits(allowed, bitorder="little").view(np.int32)[None, :]

    slots = SlotBuffer.allocate(len(settings), _HISTORY + 2)
    sampler = Sampler(arrays, slots)
    for row, values in enumerate(settings):
        slots.assign(row, SamplingParams(seed=row, **values), [0, *best[row]], prompt_length=1)
    rows = np.arange(len(settings), dtype=np.int32)
    sampler.sync(rows, rows, np.full_like(rows, _HISTORY), slots.token_ids[:, _HISTORY])
    steps = []
    for length in (_HISTORY + 1, _HISTORY + 2):
        on_device = arrays.upload(logits.copy())
        arrays.mask(on_device, rows[-1:], bits)
        steps.append(sampler.sample(on_device, rows, np.full_like(rows, length)))
        slots.token_ids[:, -1] = steps[-1].tokens
    return steps


def _draw_mismatch(steps: list[Drawn], expected: list[Drawn]) -> str | None:
    if any(ours.tokens != theirs.tokens or ours.failed for ours, theirs in zip(steps, expected, strict=True)):
        return "it drew other tokens than NumPy"
    return None if np.allclose(_logprobs(steps), _logprobs(expected), 0, _TOLERANCE) else "its logprobs are off"


def _logprobs(steps: list[Drawn]) -> NDArray[Any]:
    entries = [entry for drawn in steps for entry in drawn.logprobs.values()]
    return np.concatenate([[entry.logprob, *np.ravel(entry.top)] for entry in entries])
