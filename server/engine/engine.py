"""The loop: schedule, step, commit."""

import asyncio
import logging
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from ...backends import Backend, BackendError, Limits, SlotResult
from ...backends.batch import FinishReason
from ...sampling import InvalidParameterError, SlotBuffer
from .batching import build_batch
from .delivery import Delivery
from .job import Job, JobError, StoppedError
from .packed import Packed
from .prefix import Prefix
from .scheduler import Plan, Scheduler
from .sequence import Prompt, Sequence
from .stats import StepStats
from .stream import Stream

logger = logging.getLogger(__name__)


class _Step(NamedTuple):
    plan: Plan
    results: "asyncio.Task[Iterable[SlotResult]]"


class Engine:
    """Runs jobs on a backend, with as many steps in flight as that allows. Only it writes to the slot buffer."""

    def __init__(self, backend: Backend, limits: Limits, end_ids: frozenset[int]) -> None:
        self.limits = limits
        self.scheduler = Scheduler(limits, self._assign_slot, self._release_slot)
        self.end_ids = end_ids
        self.stats = StepStats()
        self._backend = backend
        self._slots = SlotBuffer.allocate(limits.max_num_seqs, limits.max_model_len)
        self._changed_slots: set[int] = set()
        self._ended: list[Sequence] = []  # they keep their slots and blocks until no step in flight holds them
        self._in_flight: deque[_Step] = deque()  # oldest first, which is the order in which they are committed
        self._unfinished: dict[Stream, dict[int, Sequence]] = {}  # of each open stream, by index
        self._delivery = Delivery()
        self._work = asyncio.Event()
        self._stopped: str | None = None

    @contextmanager
    def submit(self, jobs: list[Job], kind: type[Stream] = Stream) -> Iterator[Stream]:
        """Queue jobs, and give the stream of their outputs. Leaving the scope aborts whatever has not finished."""
        if self._stopped is not None:
            raise StoppedError(self._stopped)
        sequences: dict[int, Sequence] = {}

        def abort(index: int) -> None:
            if index in sequences:
                self._end(sequences[index])

        stream = kind(len(jobs), abort)
        prompts = {Prompt.key(job): Prompt(job) for job in jobs}
        for index, job in enumerate(jobs):
            sequences[index] = Sequence(job, prompts[Prompt.key(job)], stream, index, self.end_ids)
            self.scheduler.waiting.push(sequences[index])
        del prompts  # each is freed with its last sequence
        self._unfinished[stream] = sequences
        self._work.set()
        try:
            yield stream
        finally:
            for index in list(sequences):
                abort(index)
            del self._unfinished[stream]

    def prefix(self, job: Job) -> AbstractContextManager[Prefix]:
        """With `Limits.cache_identity`: a job's prompt in the cache, to be read or written. Its hold ends with this."""
        probe = Sequence(job, Prompt(job), Stream(0, lambda index: None), 0, self.end_ids)
        return self.prefix_of(probe, probe.prompt_length - 1)

    @contextmanager
    def prefix_of(self, sequence: Sequence, length: int) -> Iterator[Prefix]:
        """The same for up to `length` tokens of a sequence that waits, which may include its output."""
        prefix = Prefix(sequence, length, self.scheduler.cache, self._backend, self.limits, self.wake)
        try:
            yield prefix
        finally:
            prefix.release()

    def wake(self) -> None:
        """Have the scheduler look again at the sequences that wait."""
        self._work.set()

    async def run(self) -> None:
        """Serve until cancelled, or until the backend fails for good. Either way, open streams get an error."""
        reason = "the server is shutting down"
        try:
            while True:
                self._remove_ended()
                plan = self.scheduler.schedule(steps_in_flight=bool(self._in_flight))
                self.scheduler.cache.observers.report_evictions()
                if plan:
                    self._launch(plan)
                else:
                    await self._wait_for_work()
                while self._in_flight and self._must_commit():
                    await self._commit_step(self._in_flight.popleft())
        except Exception as error:
            reason = f"the backend has failed: {error}"
            raise
        finally:
            self._stopped = reason
            for step in self._in_flight:
                step.results.cancel()
            for stream in self._unfinished:
                stream.fail(StoppedError(reason))
                stream.wake()

    def _remove_ended(self) -> None:
        for sequence in reversed(self._ended):
            if not sequence.in_flight:
                self.scheduler.remove(sequence)
        self._ended = [sequence for sequence in self._ended if sequence.in_flight]

    def _launch(self, plan: Plan) -> None:
        batch = build_batch(plan, self._changed_slots, self.scheduler.cache, self.limits)
        results = asyncio.create_task(self.stats.timed_step(self._backend, batch, self._slots))
        self._in_flight.append(_Step(plan, results))
        for sequence, count in plan.items():
            sequence.in_flight += count
        self._changed_slots.clear()
        self._delivery.step_launched()  # wakes the readers, so that they work while the device does

    async def _wait_for_work(self) -> None:
        """Wait until a job comes or goes, or the oldest step returns."""
        self._delivery.wake_readers()
        self._work.clear()
        if self._in_flight:
            self._in_flight[0].results.add_done_callback(lambda _: self._work.set())
        await self._work.wait()

    def _must_commit(self) -> bool:
        """Whether the oldest step comes before another launch: it has returned, or no more may be in flight."""
        return len(self._in_flight) == self.limits.steps_in_flight or self._in_flight[0].results.done()

    async def _commit_step(self, step: _Step) -> None:
        plan = step.plan
        try:
            results = {result.slot: result for result in await step.results}
        except BackendError:
            raise
        except Exception as error:
            logger.exception("a step failed, and its %d sequences with it", len(plan))
            problem = f"the backend raised {type(error).__name__}; the server's log has the details"
            results = {sequence.slot: SlotResult(sequence.slot, error=problem) for sequence in plan}
        for sequence, count in plan.items():
            self._commit(sequence, count, results.get(sequence.slot) or SlotResult(sequence.slot))

    def _commit(self, sequence: Sequence, count: int, result: SlotResult) -> None:
        """Apply one sequence's result of a step in which `count` of its tokens were computed."""
        sequence.in_flight -= count
        if sequence.ended:
            return
        sequence.deferred = result.deferred
        if result.error is not None:
            error = InvalidParameterError(None, result.error) if result.caller_at_fault else JobError(result.error)
            sequence.stream.fail(error)
            self._delivery.with_news.add(sequence.stream)
            self._end(sequence)
            return
        if result.prompt_logprobs:
            sequence.prompt_logprobs.extend(result.prompt_logprobs)
            sequence.scored += len(result.prompt_logprobs)
        computed = sequence.computed + count
        # A job that brings output may have found all of its prompt cached, and then its first step counts.
        ends_prompt = computed >= sequence.prompt_length and (
            sequence.computed < sequence.prompt_length or sequence.computed == sequence.cached_tokens
        )
        if result.tokens or result.finish_reason:
            self._report(sequence, result)
            # Accepted drafts were computed in this step too. Only the newest token has no keys and values yet.
            computed = max(sequence.length - 1, sequence.computed)
        elif result.deferred:
            computed -= 1  # so that the next step runs its last token again, and draws from it
        self.scheduler.cache.advance(sequence, computed)
        if ends_prompt:
            sequence.stream.on_prompt_read(sequence.index)

    def _report(self, sequence: Sequence, result: SlotResult) -> None:
        """Add the new tokens to the sequence and its output, up to the first that ends it."""
        output = sequence.stream.output(sequence.index)
        output.cached_tokens = sequence.cached_tokens or 0
        if not sequence.output:
            output.prompt_logprobs = sequence.prompt_logprobs
            sequence.prompt_logprobs = Packed()
        finish_reason: FinishReason | None = None if sequence.job.params.max_tokens else "length"
        taken = 0
        while finish_reason is None and taken < len(result.tokens):
            finish_reason = self._append(sequence, result.tokens[taken])
            taken += 1
        output.tokens += result.tokens[:taken]
        for entry in result.logprobs[:taken]:
            output.add_logprobs(entry)
            sequence.cumulative_logprob += entry.logprob
            self._slots.cumulative_logprob[sequence.slot] = sequence.cumulative_logprob
        output.vector = result.vector
        output.finish_reason = finish_reason or result.finish_reason
        self._delivery.with_news.add(sequence.stream)
        if output.finish_reason:
            self._end(sequence)
            sequence.stream.finished()

    def _append(self, sequence: Sequence, token: int) -> FinishReason | None:
        sequence.output.append(token)
        sequence.length += 1
        self._slots.append(sequence.slot, token)
        if token in sequence.stop_ids:
            return "stop"
        return "length" if len(sequence.output) == sequence.job.params.max_tokens else None

    def _end(self, sequence: Sequence) -> None:
        """Mark a sequence as ended. Its slot and blocks are freed once no step in flight holds it."""
        if not sequence.ended:
            sequence.ended = True
            del self._unfinished[sequence.stream][sequence.index]
            self._ended.append(sequence)
            self._work.set()

    def _assign_slot(self, sequence: Sequence) -> None:
        """Write a sequence into its row of the slot buffer, when it is first scheduled or after a preemption."""
        job = sequence.job
        slot = sequence.slot
        self._slots.assign(
            slot,
            job.params,
            sequence.tokens(0, sequence.length),
            prompt_length=sequence.prompt_length,
            end_ids=self.end_ids,
            choice=job.choice,
            drawn_seed=sequence.drawn_seed,
        )
        self._slots.adapter[slot] = job.adapter.number
        self._slots.preempted[slot] = sequence.cached_tokens is not None or bool(job.output)
        self._slots.cumulative_logprob[slot] = sequence.cumulative_logprob
        self._changed_slots.add(slot)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            sequence.stream.on_scheduled()

    def _release_slot(self, slot: int) -> None:
        self._slots.finished[slot] = True
        self._backend.release(slot)
