"""A job's progress through the engine."""

from array import array

from ...backends import Limits
from ...sampling import TokenLogprobs
from .job import Job
from .stream import Stream

NO_SLOT = -1


class Sequence:
    def __init__(self, job: Job, stream: Stream, index: int, end_ids: frozenset[int]) -> None:
        self.job, self.stream, self.index = job, stream, index
        self.stop_ids = job.params.stop_ids(end_ids)
        self.tokens = array("i", job.prompt)  # the prompt, then the output
        self.prompt_length = len(job.prompt)
        self.computed = 0  # leading tokens whose keys and values are cached
        self.cached_tokens: int | None = None  # what the prefix cache gave at the first admission
        self.prompt_logprobs: list[TokenLogprobs] = []
        self.cumulative_logprob = 0.0
        self.slot = NO_SLOT
        self.tables: list[array[int]] = []  # for each cache group, a block for each block of tokens
        self.digests: list[bytes] = [] if job.digests is None else job.digests  # of full blocks, as far as needed
        self.ended = False

    @property
    def output_length(self) -> int:
        return len(self.tokens) - self.prompt_length

    def draft_room(self, limits: Limits) -> int:
        """How many draft tokens could follow the next one."""
        return max(min(limits.lookahead, self.job.params.max_tokens - self.output_length - 1), 0)

    @property
    def unscored(self) -> range:
        """The positions whose logits are still needed for the logprob of the prompt token after them."""
        return range(len(self.prompt_logprobs), self.prompt_length - 1) if self.job.params.prompt_logprobs else range(0)

    @property
    def skippable(self) -> int:
        """How many leading tokens may come from the cache: those whose logits nobody needs."""
        return self.unscored.start if self.unscored else len(self.tokens) - 1
