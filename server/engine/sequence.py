"""A job's progress through the engine."""

import secrets
from array import array
from functools import cached_property
from hashlib import blake2b
from typing import NamedTuple

from ...backends import Limits
from ...sampling import TokenLogprobs
from .job import Job
from .packed import Packed
from .stream import Stream

NO_SLOT = -1


class Prompt:
    """What a prompt's choices share, so that it is converted and hashed once, and only when it is first needed."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.digests: list[bytes] = [] if job.digests is None else job.digests  # of full blocks, as far as needed

    @staticmethod
    def key(job: Job) -> object:
        """A key that is equal for jobs that can share one `Prompt`."""
        return id(job.prompt), id(job.digests), id(job.images), job.cache_salt, job.adapter.digest

    @cached_property
    def tokens(self) -> "array[int]":
        given = self._job.prompt
        return given if isinstance(given, array) and given.typecode == "i" else array("i", given)

    @cached_property
    def root(self) -> bytes:
        """The digest that comes before the first block's."""
        adapter = blake2b(self._job.adapter.digest, digest_size=32).digest()
        return blake2b(adapter + self._job.cache_salt.encode(), digest_size=32, person=b"root").digest()


class Shortage(NamedTuple):
    """Why a sequence did not fit in the cache."""

    group: int
    wanted: int  # free blocks
    unshared: bytes | None  # the digest of its first block that no running sequence held


class Sequence:
    def __init__(self, job: Job, prompt: Prompt, stream: Stream, index: int, end_ids: frozenset[int]) -> None:
        self.job = job
        self.prompt = prompt
        self.stream = stream
        self.index = index
        self.stop_ids = job.params.stop_ids(end_ids)
        # Drawn once, so that a preemption keeps its noise.
        self.drawn_seed = secrets.randbits(64) if job.drawn_seed is None else job.drawn_seed
        self.output = array("i", job.output)
        self.prompt_length = len(job.prompt)
        self.length = self.prompt_length + len(self.output)
        self.computed = 0  # leading tokens whose keys and values are cached
        self.in_flight = 0  # tokens after those, which steps in flight are computing
        self.deferred = False  # its last draw gave no token
        self.cached_tokens: int | None = None  # what the prefix cache gave at the first admission
        self.scored = 0  # prompt tokens that have their logprob
        self.prompt_logprobs: Packed[TokenLogprobs] = Packed()  # until the first output takes them
        self.cumulative_logprob = 0.0
        self.slot = NO_SLOT
        self.tables: list[array[int]] = []  # for each cache group, a block for each block of tokens
        self.digests: list[bytes] = []  # of the full blocks after the prompt's, as far as needed
        self.shortage: Shortage | None = None
        self.ended = False

    def tokens(self, start: int, end: int) -> "array[int]":
        """A slice of the prompt followed by the output."""
        split = self.prompt_length
        if start >= split:
            return self.output[start - split : end - split]
        tokens = self.prompt.tokens[start:end]
        return tokens if end <= split else tokens + self.output[: end - split]

    def draft_room(self, limits: Limits) -> int:
        """How many draft tokens could follow the next one."""
        return max(min(limits.lookahead, self.job.params.max_tokens - len(self.output) - 1), 0)

    @property
    def can_run_ahead(self) -> bool:
        """While a step in flight draws its next token: whether a later step is likely to be needed for that token."""
        drawn = self.computed + self.in_flight + 1 - self.prompt_length
        return drawn < self.job.params.max_tokens and not self.deferred

    @property
    def unscored(self) -> range:
        """The positions whose logits are still needed for the logprob of the prompt token after them."""
        return range(self.scored, self.prompt_length - 1) if self.job.params.prompt_logprobs else range(0)

    @property
    def skippable(self) -> int:
        """How many leading tokens may come from the cache: those whose logits nobody needs."""
        return self.unscored.start if self.unscored else self.length - 1
