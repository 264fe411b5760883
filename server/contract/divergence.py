"""The clauses that can judge a kernel. A mean over many tokens shows errors that one logprob's tolerance hides."""

import time
from collections.abc import Sequence

import numpy as np

from ...backends import Capability
from ...sampling import NumpyArrays
from ...sampling.params import MAX_LOGPROBS
from ..engine import Job
from .rig import NotApplicableError, Rig, Trial, require

# Bounds on the mean KL divergence, in nats. docs/backends.md has the measurements that they come from.
BOUNDS = {"float32": 1e-5, "float16": 2e-4, "bfloat16": 8e-3, "int8": 6e-2, "int4": 1.5}
STORED_QUANTIZED_BOUND = 1.5  # trtllm calls any quantized checkpoint int8, though it may have 4 bits

_STREAMS = 4
_TOKENS = 24  # of each stream, and twice that after a long prompt
_LONG = 2048  # where fixed masks and tables tend to end
_BEYOND = 70  # more than a kernel's tile of keys
_SHORT_WINDOW = 128  # the other clauses pass such a window
_TIMED_LENGTH = 256


async def divergence(rig: Rig) -> str:
    rig.need(Capability.LOGPROBS)
    jobs = [_job(rig, 24, _TOKENS) for _ in range(_STREAMS)]
    return _judge(rig, await rig.observe(*jobs))


async def long_context(rig: Rig) -> str:
    """Generates past 2,048 positions and past every window, or past as many of those as the limits and time allow."""
    limits = rig.limits
    room = min(limits.max_prompt_len or limits.max_model_len, limits.max_model_len - 2 * _TOKENS)
    windows = {size + sink_tokens for size, sink_tokens in rig.reference.windows if size and size > _SHORT_WINDOW}
    edges = {_LONG, *windows}
    lengths = [edge + _BEYOND for edge in edges if edge + _BEYOND <= room]
    if not lengths:
        raise NotApplicableError(f"the limits allow no prompt of {min(edges) + _BEYOND} tokens")
    length = await _longest_in_time(rig, lengths)
    if Capability.LOGPROBS not in limits.capabilities:
        await rig.run(rig.job(rig.random_prompt(length)))
        return f"{length} tokens"
    return f"{length} tokens; {_judge(rig, await rig.observe(_job(rig, length, 2 * _TOKENS)))}"


def estimate(trial: Trial) -> list[float]:
    """For each token, the KL divergence of the reference's distribution from the backend's.

    With d as the reference's logprob less the backend's, that is the mean of `exp(d) - 1 - d` under the backend's
    distribution. The likeliest tokens stand in for it or, where none are reported, the one that was drawn from it.
    """
    rows = NumpyArrays().log_softmax(trial.logits)
    estimates = []
    for row, token, entry in zip(rows, trial.output.tokens, trial.output.logprobs, strict=True):
        ids, logprobs = map(np.array, zip(*entry.top or [(token, entry.logprob)], strict=True))
        errors = np.minimum(row[ids] - logprobs, 50)
        estimates.append(float(np.average(np.expm1(errors) - errors, weights=np.exp(logprobs - logprobs.max()))))
    return estimates


def _job(rig: Rig, prompt_length: int, tokens: int) -> Job:
    """Its prompt does not repeat. A model that copies is so sure of each token that no error shows."""
    alternatives = MAX_LOGPROBS if Capability.TOP_LOGPROBS in rig.limits.capabilities else 0
    tokens = min(tokens, rig.limits.max_output_len or tokens)
    return rig.sampled(rig.random_prompt(prompt_length), max_tokens=tokens, logprobs=alternatives)


def _judge(rig: Rig, trials: Sequence[Trial]) -> str:
    precision = rig.limits.precision
    # A step backend reads the very weights that the reference does, so only its own rounding counts.
    is_stored_quantized = precision == "int8" and not (rig.config.quantization or rig.shared_sampler)
    bound = STORED_QUANTIZED_BOUND if is_stored_quantized else BOUNDS[precision]
    estimates = np.sort([each for trial in trials for each in estimate(trial)])
    require(np.isfinite(estimates).all(), "a logprob is not a number")
    # Honest rounding can send a token to another expert, and one such token would outweigh all the others.
    excused = len(estimates) // 10 if rig.reference.has_experts else 0
    mean = estimates[: len(estimates) - excused].mean()
    require(mean <= bound, f"the mean KL divergence is {mean:.2g}, and {precision} allows {bound:g}")
    return f"mean KL divergence {mean:.2g}, of {bound:g} allowed"


async def _longest_in_time(rig: Rig, lengths: Sequence[int]) -> int:
    """Times a short prompt on both sides, since the reference may need many minutes for a large model's long one."""
    start = time.perf_counter()
    await rig.observe(rig.job(rig.random_prompt(_TIMED_LENGTH), max_tokens=1))
    per_token = (time.perf_counter() - start) / _TIMED_LENGTH

    def seconds(length: int) -> float:
        return per_token * length * (1 + length / _LONG)  # attention costs more with every position

    if affordable := [length for length in lengths if seconds(length) <= rig.seconds_per_check / 2]:
        return max(affordable)
    raise NotApplicableError(f"{min(lengths)} tokens would take about {seconds(min(lengths)):.0f} s here")
