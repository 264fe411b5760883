"""The one sampler. It runs on the device that holds the logits, and makes one transfer to the host."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import logprobs, rules
from .arrays import MASKED, Array, Arrays
from .draws import Draws
from .grammar import GrammarMasks
from .logprobs import TokenLogprobs
from .slots import NO_LOGPROBS, HostSlots, SlotBuffer
from .stages import Stages


class Failure(NamedTuple):
    """Why a row's token must not be used."""

    message: str
    caller_at_fault: bool


_NOT_FINITE = Failure("the model's logits are not finite numbers", caller_at_fault=False)


class Drawn(NamedTuple):
    """What the sampler gives for one step's rows of logits."""

    tokens: list[int]
    logprobs: dict[int, TokenLogprobs]  # by row, for the rows that asked
    failed: dict[int, Failure]  # by row
    deferred: frozenset[int] = frozenset()  # rows whose grammar's mask was not ready, and whose tokens mean nothing


class Sampler:
    def __init__(self, arrays: Arrays, slots: HostSlots, processors: Sequence[rules.LogitsProcessor] = ()) -> None:
        """`processors` run after the built-in penalties and before temperature."""
        self._arrays = arrays
        self._host = slots
        # What the device holds of each column but the wide `token_ids`, if it has its own copy. These very arrays
        # are uploaded, since the engine may be filling another row meanwhile.
        self._uploaded = [
            None if arrays.shares_host_memory or column is slots.token_ids else column.copy()
            for column in slots.columns()
        ]
        sources = zip(slots.columns(), self._uploaded, strict=True)
        self._device = SlotBuffer(*(column if copy is None else copy for column, copy in sources)).map(arrays.upload)
        self._stages = arrays if isinstance(arrays, Stages) else Stages()
        self._processors = tuple(processors)
        self.grammars = GrammarMasks(slots)

    def sync(self, changed: NDArray[Any], slots: NDArray[Any], positions: NDArray[Any], tokens: NDArray[Any]) -> None:
        """Update the device's copy: whole rows for `changed`, and `tokens[i]` at `(slots[i], positions[i])`."""
        arrays = self._arrays
        if arrays.shares_host_memory:
            return
        if len(changed):
            self._upload_rows(changed)
        if len(tokens):
            places = arrays.upload(np.stack([slots, positions]).astype(np.int64))
            arrays.assign(self._device.token_ids, (places[0], places[1]), arrays.upload(tokens))
        if self._processors:  # the engine writes these between steps, and no built-in rule reads them
            host = self._host
            self._device = replace(
                self._device,
                length=arrays.upload(host.length),
                cumulative_logprob=arrays.upload(host.cumulative_logprob),
                finished=arrays.upload(host.finished),
            )

    def read_tokens(self, slots: NDArray[Any], positions: NDArray[Any]) -> Array:
        """The device's ids at `(slots[i], positions[i])`, as int64. They include those that `launch` has queued."""
        arrays = self._arrays
        places = arrays.upload(np.stack([slots, positions]).astype(np.int64))
        ids = arrays.take_from_rows(self._device.token_ids, places[0], places[1][:, None])
        return arrays.to_int64(ids.reshape((-1,)))

    def _upload_rows(self, changed: NDArray[Any]) -> None:
        """Copy rows to the device. A slot's next request mostly has the same settings, and those are not sent again."""
        arrays = self._arrays
        rows = (arrays.upload(changed.astype(np.int64)),)
        for target, source, uploaded in zip(self._device.columns(), self._host.columns(), self._uploaded, strict=True):
            values = source[changed]
            if uploaded is not None and np.array_equal(uploaded[changed], values):
                continue
            arrays.assign(target, rows, arrays.upload(values))
            if uploaded is not None:  # only now, since the upload may fail and the server go on
                uploaded[changed] = values

    def sample(self, logits: Array, slots: NDArray[Any], lengths: NDArray[Any]) -> Drawn:
        """Draw the token after the first `lengths[i]` tokens of `slots[i]`. Overwrites `logits`."""
        return self.launch(logits, slots, lengths)()

    @np.errstate(all="ignore")  # masked logits overflow harmlessly, and rows of NaN are reported in `failed`
    def launch(self, logits: Array, slots: NDArray[Any], lengths: NDArray[Any]) -> Callable[[], Drawn]:
        """Queue all of `sample`'s work on the device, and return a function that waits for the result.

        That function may run on any thread, and after the slots have changed. A device with its own copy of
        `token_ids` also gets each id there, at `(slots[i], lengths[i])`, for the next step to read.
        The host's copy is left to the engine.
        """
        arrays = self._arrays
        draws = Draws(arrays, self._host, self._device, slots, lengths)
        problems, deferred = self.grammars.apply(logits, draws)
        logprob_counts = self._host.logprob_count[slots]
        asking = np.flatnonzero(logprob_counts != NO_LOGPROBS)
        if len(asking):
            asking_draws = draws.subset(asking)
            asking_rows = arrays.upload(asking)
            distribution = logprobs.reported_distribution(logits[asking_rows], asking_draws)

        self._stages.penalize(logits, draws)
        for processor in self._processors:
            processor(logits, draws)
        tokens, results = self._stages.pick(logits, draws)

        if len(asking):
            packed = logprobs.pack(distribution, tokens[asking_rows], asking_draws)
            results = arrays.concat([results, packed.reshape((1, -1))])
        wait = arrays.start_download(results)
        return lambda: _unpack(wait()[0], logprob_counts, problems, deferred)

    @np.errstate(all="ignore")
    def score(self, logits: Array, slots: NDArray[Any], lengths: NDArray[Any]) -> list[TokenLogprobs]:
        """Raw logprobs of the prompt token that follows the first `lengths[i]` tokens of `slots[i]`."""
        draws = Draws(self._arrays, self._host, self._device, slots, lengths)
        targets = draws.per_row(self._host.token_ids[slots, lengths].astype(np.int64))
        packed = logprobs.pack(self._arrays.log_softmax(logits), targets, draws)
        return logprobs.unpack(self._arrays.download(packed), self._host.logprob_count[slots])


def _unpack(
    flat: NDArray[Any], logprob_counts: NDArray[Any], problems: dict[int, str], deferred: frozenset[int]
) -> Drawn:
    """Read a step's one download: each row's id, then each id's logit, then the logprobs of the rows that asked."""
    rows = len(logprob_counts)
    unusable = np.flatnonzero(~(np.abs(flat[rows : 2 * rows]) < -MASKED))
    failed = dict.fromkeys(unusable.tolist(), _NOT_FINITE)
    failed |= {row: Failure(problem, caller_at_fault=True) for row, problem in problems.items()}
    asking = np.flatnonzero(logprob_counts != NO_LOGPROBS)
    reported = logprobs.unpack(flat[2 * rows :].reshape(len(asking), -1), logprob_counts[asking]) if len(asking) else []
    return Drawn(
        tokens=flat[:rows].astype(np.int64).tolist(),
        logprobs=dict(zip(asking.tolist(), reported, strict=True)),
        failed=failed,
        deferred=deferred,
    )
