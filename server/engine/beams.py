"""Beam search, as rounds of ordinary one-token jobs. The prefix cache is what lets beams share their blocks."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import NamedTuple

from ...sampling import SamplingParams, TokenLogprobs
from ...sampling.params import MAX_LOGPROBS
from .engine import Engine
from .job import Job, JobError
from .stream import Stream

MAX_WIDTH = 16
MAX_BEAM_TOKENS = 2**17  # beams times prompt tokens: each round walks all their blocks on the event loop


class _Beam(NamedTuple):
    logprob: float
    tokens: tuple[int, ...]
    steps: tuple[TokenLogprobs, ...]
    digests: list[bytes]  # handed down, so that no round hashes the whole prompt again


@contextmanager
def search_beams(engine: Engine, jobs: list[Job], width: int, length_penalty: float) -> Iterator[Stream]:
    """As `Engine.submit`, with `width` outputs for each job, best first. They come whole, when its search ends."""
    stream = Stream(len(jobs) * width, abort=lambda index: None)
    with ExitStack() as stack:
        for index, job in enumerate(jobs):
            search = _Search(engine, job, width, length_penalty, stream, index * width)
            stack.callback(search.close)
            search.start_round()
        yield stream


class _Round(Stream):
    """Is told at once when its last job ends, so that the next round joins the very next step."""

    search: "_Search"
    unfinished: int

    def finished(self) -> None:
        self.unfinished -= 1
        if not self.unfinished:
            self.search.end_round()

    def fail(self, error: Exception) -> None:
        self.search.stream.fail(error)
        self.search.stream.wake()


class _Search:
    """Follows transformers: a finished beam scores its logprob over length**penalty, and stopping is its heuristic."""

    def __init__(self, engine: Engine, job: Job, width: int, length_penalty: float, stream: Stream, first: int) -> None:
        self._engine, self._job, self._width, self._length_penalty = engine, job, width, length_penalty
        self.stream, self._first = stream, first
        self._stop_ids = job.params.stop_ids(engine.end_ids)
        self._live, self._done = [_Beam(0.0, (), (), [])], list[_Beam]()
        self._scope = ExitStack()
        self._cached_tokens = 0
        self.close: Callable[[], None] = self._scope.close

    def start_round(self) -> None:
        job, first = self._job, not self._live[0].tokens
        candidates = min(max(self._width + len(self._stop_ids), job.params.logprobs or 0), MAX_LOGPROBS)
        params = SamplingParams(max_tokens=1, temperature=0, logprobs=candidates)
        prompts = [[*job.prompt, *beam.tokens] for beam in self._live]
        jobs = [
            replace(
                job, prompt=prompt, params=params, shared_tokens=len(prompt), resumes=not first, digests=beam.digests
            )
            for prompt, beam in zip(prompts, self._live, strict=True)
        ]
        started = self._scope.enter_context(self._engine.submit(jobs, _Round))
        assert isinstance(started, _Round)
        self._round = started
        self._round.search, self._round.unfinished = self, len(jobs)
        if first:
            self._round.on_seated = lambda: [self.stream.on_seated() for _ in range(self._width)]

    def end_round(self) -> None:
        outputs = [self._round.output(index) for index in range(len(self._live))]
        self._scope.close()
        params, length = self._job.params, len(self._live[0].tokens) + 1
        self._cached_tokens = outputs[0].cached_tokens if length == 1 else self._cached_tokens
        candidates = [
            (beam.logprob + logprob, token, TokenLogprobs(logprob, output.logprobs[0].top[: params.logprobs]), beam)
            for beam, output in zip(self._live, outputs, strict=True)
            for token, logprob in output.logprobs[0].top
            if length > params.min_tokens or token not in self._stop_ids
        ]
        self._live = []
        for rank, (logprob, token, step, parent) in enumerate(sorted(candidates, key=lambda one: -one[0])):
            ends = token in self._stop_ids or length == params.max_tokens
            if rank < self._width or (not ends and len(self._live) < self._width):
                (self._done if ends else self._live).append(
                    _Beam(logprob, (*parent.tokens, token), (*parent.steps, step), list(parent.digests))
                )
        self._done = sorted(self._done, key=self._score, reverse=True)[: self._width]
        hopeless = (
            len(self._done) == self._width and self._live and self._score(self._live[0]) <= self._score(self._done[-1])
        )
        if self._live and not hopeless:
            self.start_round()
        else:
            self._report()

    def _score(self, beam: _Beam) -> float:
        return float(beam.logprob / len(beam.tokens) ** self._length_penalty)

    def _report(self) -> None:
        for index, beam in enumerate(self._done, self._first):
            output = self.stream.output(index)
            output.tokens, output.cumulative_logprob, output.cached_tokens = (
                list(beam.tokens),
                beam.logprob,
                self._cached_tokens,
            )
            output.logprobs = [] if self._job.params.logprobs is None else list(beam.steps)
            output.finish_reason = "stop" if beam.tokens[-1] in self._stop_ids else "length"
        if len(self._done) < self._width:
            self.stream.fail(JobError("too few tokens are allowed for a beam search of this width"))
        self.stream.wake()
