"""Takes up a request from the tokens that another worker made."""

import secrets
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from hashlib import blake2b
from itertools import count
from typing import Annotated

import msgspec

from ...backends import Capability, Limits
from ...backends.batch import FinishReason
from ...sampling import TokenLogprobs
from ..engine import Job

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**31 - 1)]


class ResumeError(Exception):
    """This worker cannot go on with a reply. Another may."""

    def __init__(self, why: str) -> None:
        super().__init__(f"the reply cannot go on here, since {why}")


class Portion(msgspec.Struct, array_like=True, omit_defaults=True):
    """The part of a job's output that one delta was read from. Reading it again gives the same delta."""

    index: _Count
    tokens: list[_Count]
    finish_reason: FinishReason | None = None
    # In a choice's first portion.
    seed: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{1,16}$")] | None = None
    cached_tokens: _Count = 0
    logprobs: list[TokenLogprobs] = []  # only where later events repeat them


@dataclass
class Progress:
    """How far one choice had come."""

    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    seed: int = 0
    is_finished: bool = False

    def add(self, portion: Portion) -> None:
        if self.is_finished:
            raise ResumeError("a choice goes on after its end")
        self.tokens.extend(portion.tokens)
        self.is_finished = portion.finish_reason is not None
        if portion.seed is not None:
            self.seed = int(portion.seed, 16)


def new_nonce() -> str:
    return secrets.token_hex(16)


def ids_from(nonce: str, purpose: str) -> Iterator[str]:
    """Ids that look random, and are the same on every worker that a reply passes through."""
    return (blake2b(f"{nonce} {purpose} {number}".encode(), digest_size=16).hexdigest() for number in count())


def seed_of(job: Job) -> str:
    seed = job.drawn_seed if job.params.seed is None else job.params.seed
    assert seed is not None
    return f"{seed % 2**64:x}"


def resumed(job: Job, progress: Progress, limits: Limits) -> Job:
    """The job, as it goes on from where it had come."""
    made = len(progress.tokens)
    if made and max(progress.tokens) >= limits.vocab_size:
        raise ResumeError("it has a token that this model lacks")
    if progress.is_finished:
        return job
    params = job.params if job.params.seed is None else replace(job.params, seed=progress.seed)  # --seed draws one
    if made:
        if not (limits.cache_groups or Capability.RESUMPTION in limits.capabilities):
            raise ResumeError("the backend cannot start from another's output")
        if made >= params.max_tokens:
            raise ResumeError(f"it has {made} tokens already, and there is room for {params.max_tokens}")
        longest = limits.max_num_batched_tokens if limits.whole_prompts else limits.max_prompt_len
        if longest is not None and len(job.prompt) + made > longest:
            raise ResumeError(f"the backend reads at most {longest} tokens")
        params = replace(params, prompt_logprobs=False)  # they were sent before any token
    return replace(job, params=params, output=progress.tokens, drawn_seed=progress.seed, resumes=True)
