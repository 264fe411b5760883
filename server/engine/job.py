"""What the engine takes, and what it gives back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...backends.batch import FinishReason, ImageSpan
from ...sampling import Grammar, SamplingParams, TokenLogprobs
from ...sampling.token_rules import TokenRules
from .packed import Packed


class Adapter(NamedTuple):
    number: int  # as the backend knows it
    digest: bytes  # of its content


BASE_MODEL = Adapter(0, b"")
MAX_ADAPTERS = 64
IMAGE_SALT_BYTES = 16  # an image's digest ends in this many that stand for its job's `cache_salt`


@dataclass(frozen=True, slots=True)
class Job:
    """One sequence to generate, already checked against the backend's limits."""

    prompt: Sequence[int]  # never changed; jobs submitted together with the same object share its digests
    params: SamplingParams
    choice: int = 0  # tells apart the noise of jobs that share a seed
    priority: int = 0  # lowest first
    caller: str = ""  # within a priority, callers take turns
    cache_salt: str = ""  # only jobs with the same salt share cached blocks
    grammar: Grammar | None = None
    token_rules: TokenRules | None = None
    adapter: Adapter = BASE_MODEL
    shared_tokens: int = 0  # other jobs begin with exactly this many of its tokens, so even a partial block is shared
    digests: list[bytes] | None = None  # of its leading blocks, if known; the engine adds to this very list
    resumes: bool = False  # it continues work that has already waited its turn
    images: Sequence[ImageSpan] = ()  # in the prompt's order
    second_start: int = 0  # see `Batch.second_starts`
    output: Sequence[int] = ()  # made elsewhere, and short of `max_tokens`; the job goes on from it, as if preempted
    drawn_seed: int | None = None  # for `params` without a seed, if its caller needs to know the noise


@dataclass(slots=True)
class Output:
    """What one job has produced since its reader last looked."""

    index: int  # of the job, among those submitted with it
    cached_tokens: int = 0
    tokens: list[int] = field(default_factory=list)
    logprobs: Sequence[TokenLogprobs] = ()
    prompt_logprobs: Sequence[TokenLogprobs] = ()  # in a job's first output; the first token has none
    cumulative_logprob: float | None = None  # of a beam
    vector: NDArray[np.float32] | None = None  # from an embedding model
    finish_reason: FinishReason | None = None

    def add_logprobs(self, entry: TokenLogprobs) -> None:
        if not isinstance(self.logprobs, Packed):  # most outputs never need one
            self.logprobs = Packed()
        self.logprobs.append(entry)


class JobError(Exception):
    """A job could not be finished, through no fault of its caller."""


class StoppedError(JobError):
    """The engine has stopped, so the caller should try another server."""
