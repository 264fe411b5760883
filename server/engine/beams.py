"""Beam search, as rounds of ordinary one-token jobs. The prefix cache is what lets beams share their blocks."""

import logging
from array import array
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import NamedTuple

from ...sampling import InvalidParameterError, SamplingParams, TokenLogprobs
from ...sampling.params import MAX_LOGPROBS
from .engine import Engine
from .job import Job, JobError
from .stream import Stream

logger = logging.getLogger(__name__)

MAX_WIDTH = 16
MAX_BEAM_TOKENS = 2**17  # beams times prompt tokens: each round copies and walks them all on the event loop

_Top = tuple[tuple[int, float], ...]  # as `TokenLogprobs.top`


class _Step(NamedTuple):
    """A token's logprobs, linked to those before it, so that extending a beam copies none."""

    logprobs: TokenLogprobs
    previous: "_Step | None"


class _Beam(NamedTuple):
    logprob: float
    tokens: "array[int]"  # the output so far
    last_step: _Step | None
    digests: list[bytes]  # handed down, so that no round hashes the whole prompt again


class _RoundParams(SamplingParams):
    def __post_init__(self) -> None:
        """Checks nothing: to see past the stop ids, a round may need more logprobs than a request can ask for."""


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
    """The stream of one round's jobs. It starts the next round as its last job ends, in time for the very next step."""

    search: "_Search"
    unfinished: int

    def finished(self) -> None:
        self.unfinished -= 1
        if self.unfinished:
            return
        try:
            self.search.end_round()
        except InvalidParameterError as error:
            self.fail(error)
        except Exception as error:  # this runs inside the engine's loop, which must go on for the other requests
            logger.exception("a round of a beam search failed")
            self.fail(JobError(f"the beam search raised {type(error).__name__}; the server's log has the details"))

    def fail(self, error: Exception) -> None:
        self.search.stream.fail(error)
        self.search.stream.wake()


class _Search:
    """The beam search for one prompt.

    As in transformers, a finished beam scores its logprob over length**penalty, and the search stops once the best live
    beam scores no more than the worst of `width` finished ones.
    """

    def __init__(self, engine: Engine, job: Job, width: int, length_penalty: float, stream: Stream, first: int) -> None:
        self.stream = stream
        self._engine = engine
        self._job = job
        self._width = width
        self._length_penalty = length_penalty
        self._first = first  # the index of its best beam's output
        self._prompt = array("i", job.prompt)
        self._stop_ids = job.params.stop_ids(engine.end_ids)
        # Among this many of a beam's best tokens, `width` are sure not to be stop ids. Fewer are nearly always enough,
        # so rounds ask for fewer until one falls short.
        self._most_logprobs = min(max(width + len(self._stop_ids), job.params.logprobs or 0), engine.limits.vocab_size)
        self._logprobs = min(self._most_logprobs, MAX_LOGPROBS)
        self._live = [_Beam(0.0, array("i"), None, [])]
        self._done: list[_Beam] = []
        self._scope = ExitStack()
        self._cached_tokens: int | None = None  # known once the first round has ended

    def close(self) -> None:
        self._scope.close()

    def start_round(self) -> None:
        """Submit a one-token job for each live beam, which asks for its most likely next tokens."""
        first = self._cached_tokens is None
        job = replace(
            self._job,
            params=_RoundParams(max_tokens=1, temperature=0, logprobs=self._logprobs),
            shared_tokens=len(self._prompt) + len(self._live[0].tokens),
            resumes=not first,
        )
        jobs = [replace(job, prompt=self._prompt + beam.tokens, digests=beam.digests) for beam in self._live]
        started = self._scope.enter_context(self._engine.submit(jobs, _Round))
        assert isinstance(started, _Round)
        self._round = started
        started.search = self
        started.unfinished = len(jobs)
        if first:
            started.on_scheduled = self._report_scheduled
            started.on_prompt_read = lambda _: self.stream.on_prompt_read(self._first)

    def end_round(self) -> None:
        """Extend the beams by the round's logprobs, then start another round or report the result."""
        outputs = [self._round.output(index) for index in range(len(self._live))]
        self._scope.close()
        if self._cached_tokens is None:
            self._cached_tokens = outputs[0].cached_tokens
        tops = [output.logprobs[0].top for output in outputs]
        if all(map(self._suffices, tops)):
            self._extend(tops)
        elif self._logprobs < self._most_logprobs:
            self._logprobs = self._most_logprobs  # and the round is run again
        else:
            raise InvalidParameterError(
                "stop_token_ids", "this backend gives too few logprobs for a beam search with so many stop_token_ids"
            )
        if self._live and not self._cannot_improve():
            self.start_round()
        else:
            self._report()

    def _report_scheduled(self) -> None:
        for _ in range(self._width):
            self.stream.on_scheduled()

    def _suffices(self, top: _Top) -> bool:
        """Whether no token beyond these could be among the beams that go on."""
        return len(top) >= self._most_logprobs or sum(token not in self._stop_ids for token, _ in top) >= self._width

    def _extend(self, tops: list[_Top]) -> None:
        """Rank every one-token extension of the live beams, and keep the best.

        Each of the best `width` either ends or goes on. Further ones fill the places of those that end.
        """
        params = self._job.params
        length = len(self._live[0].tokens) + 1
        candidates = [
            (parent.logprob + logprob, token, TokenLogprobs(logprob, top[: params.logprobs or 0]), parent)
            for parent, top in zip(self._live, tops, strict=True)
            for token, logprob in self._contenders(top, may_stop=length > params.min_tokens)
        ]
        self._live = []
        for rank, (logprob, token, logprobs, parent) in enumerate(sorted(candidates, key=lambda one: -one[0])):
            ends = token in self._stop_ids or length == params.max_tokens
            if rank < self._width or (not ends and len(self._live) < self._width):
                step = None if params.logprobs is None else _Step(logprobs, parent.last_step)
                beam = _Beam(logprob, parent.tokens + array("i", [token]), step, [] if ends else list(parent.digests))
                (self._done if ends else self._live).append(beam)
        self._done = sorted(self._done, key=self._score, reverse=True)[: self._width]

    def _contenders(self, top: _Top, *, may_stop: bool) -> list[tuple[int, float]]:
        """Those of one beam's tokens that could be kept, best first. A stop id must be among its `width` best."""
        best = [entry for entry in top[: self._width] if may_stop or entry[0] not in self._stop_ids]
        return best + [entry for entry in top[self._width :] if entry[0] not in self._stop_ids][: self._width]

    def _cannot_improve(self) -> bool:
        return len(self._done) == self._width and self._score(self._live[0]) <= self._score(self._done[-1])

    def _score(self, beam: _Beam) -> float:
        return float(beam.logprob / len(beam.tokens) ** self._length_penalty)

    def _report(self) -> None:
        if len(self._done) < self._width:
            raise InvalidParameterError(
                "n", f"n is {self._width}, and stop_token_ids and the token limits allow only {len(self._done)} beams"
            )
        for index, beam in enumerate(self._done, self._first):
            output = self.stream.output(index)
            output.tokens = beam.tokens.tolist()
            output.cumulative_logprob = beam.logprob
            output.cached_tokens = self._cached_tokens or 0
            output.logprobs = _unlinked(beam.last_step)
            output.finish_reason = "stop" if beam.tokens[-1] in self._stop_ids else "length"
        self.stream.wake()


def _unlinked(step: _Step | None) -> list[TokenLogprobs]:
    logprobs = []
    while step is not None:
        logprobs.append(step.logprobs)
        step = step.previous
    return logprobs[::-1]
