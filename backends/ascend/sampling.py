"""Where the sampler runs. It needs exact 64-bit integers, which not every NPU and CANN release provides."""

import logging
from typing import Any

import numpy as np

from ...sampling import Arrays, NumpyArrays, Sampler, SamplingParams, SlotBuffer
from ...sampling.noise import draw_keys, token_hashes
from ...sampling.sampler import Drawn
from ..errors import one_line

logger = logging.getLogger(__name__)

_HISTORY = 6
_TOLERANCE = 1e-3


def checked_arrays(arrays: Arrays, vocab_size: int) -> Arrays:
    """`arrays` if they sample as NumPy does, at the model's vocabulary size. Otherwise NumPy's, with a warning."""
    expected = _sample(NumpyArrays(), vocab_size)
    try:
        problem = _hash_mismatch(arrays, vocab_size) or _draw_mismatch(_sample(arrays, vocab_size), expected)
    except Exception as error:  # vendors raise all kinds, and each means the same here
        problem = f"it raised {type(error).__name__}: {one_line(error)}"
    if problem is None:
        return arrays
    logger.warning("sampling on the NPU failed its check at load, so the host samples instead: %s", problem)
    return NumpyArrays()


def _hash_mismatch(arrays: Arrays, vocab_size: int) -> str | None:
    rows = np.arange(4)
    keys = draw_keys(rows, rows, rows)
    hashes = arrays.download(token_hashes(arrays.upload(keys), arrays.arange(vocab_size)[None, :]))
    exact = np.array_equal(hashes, token_hashes(keys, np.arange(vocab_size)[None, :]))
    return None if exact else "its 64-bit integer arithmetic is not exact"


def _sample(arrays: Arrays, vocab_size: int) -> Drawn:
    """Each row's tokens so far are its best ones, so that a penalty that does nothing changes the draw."""
    logits = np.random.default_rng(0).standard_normal((11, vocab_size), np.float32)
    logits[0, [vocab_size // 2, -1]] = 9  # a tie, which the lower id must win
    best = np.argsort(-logits, axis=1)[:, :_HISTORY].tolist()
    settings: list[dict[str, Any]] = [
        {"temperature": 0},
        {"temperature": 0, "repetition_penalty": 9.0},
        {"temperature": 0, "frequency_penalty": 2.0},
        {"temperature": 0, "presence_penalty": 2.0},
        {"temperature": 0, "min_tokens": 9, "stop_token_ids": frozenset(best[4])},
        {"temperature": 0, "logit_bias": {vocab_size - 1: 50.0}},
        {"temperature": 3.0, "logprobs": 3},
        {"temperature": 3.0, "top_k": 3},
        {"temperature": 3.0, "min_p": 0.8},
        {"temperature": 3.0, "top_p": 0.01},
        {"temperature": 0.2, "top_p": 0.5, "logprobs": 1, "top_p_normalized_logprobs": True},
    ]
    slots = SlotBuffer.allocate(len(settings), _HISTORY + 1)
    sampler = Sampler(arrays, slots)
    for row, values in enumerate(settings):
        slots.assign(row, SamplingParams(seed=row, **values), [0, *best[row]], prompt_length=1)
    rows = np.arange(len(settings), dtype=np.int32)
    sampler.sync(rows, rows, np.full_like(rows, _HISTORY), slots.token_ids[:, _HISTORY])
    return sampler.sample(arrays.upload(logits), rows, np.full_like(rows, _HISTORY + 1))


def _draw_mismatch(drawn: Drawn, expected: Drawn) -> str | None:
    if drawn.tokens != expected.tokens or drawn.failed:
        return "it drew other tokens than NumPy"
    return None if np.allclose(_numbers(drawn), _numbers(expected), 0, _TOLERANCE) else "its logprobs are off"


def _numbers(drawn: Drawn) -> Any:
    return np.concatenate([[entry.logprob, *np.ravel(entry.top)] for entry in drawn.logprobs.values()])
