"""Learns from an engine's steps how long a stream waits between tokens, for any number of streams."""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...backends import Batch, Limits, SlotResult
from ...sampling import HostSlots

SAMPLES = 5  # their median counts, so neither a step that compiles nor one that stalls does

_HALF_LIFE = 10.0  # seconds, of a sample's weight
_LEAST_WEIGHT = 1e-3  # an old sample still tells of batches that have not run since
_REFIT_SECONDS = 0.05
_SMOOTHING = 1 / 32  # of the running means, for each sample
_PROMPT_STEPS = 64  # the time that a prompt takes from the streams beside it is spread over this many of their tokens


class _Load(NamedTuple):
    """What a step's time is taken to be linear in."""

    rows: float  # sequences that decode
    context: float  # their tokens, together
    prompt: float  # tokens of prompts that are read beside them


class _Sample(NamedTuple):
    seconds: float
    load: _Load
    at: float


class StepTimes:
    """Fits a line to a few recent steps of each size of batch, and scales it to the very latest, whatever their size.

    The line gives the shape, and the scale follows a device that has just become slower or faster.
    """

    def __init__(self, limits: Limits, clock: Callable[[], float] = time.monotonic) -> None:
        self._stages = limits.steps_in_flight if limits.pipelined else 1
        self._clock = clock
        self._by_size: dict[tuple[int, int, int], deque[_Sample]] = {}
        self._latest: deque[_Sample] = deque(maxlen=SAMPLES)
        self._line: list[float] = []  # seconds for a step, and for each part of its `_Load`
        self._fitted_at = -math.inf
        self._seconds = self._progress = 0.0  # of the sample being taken; progress is in tokens for each row
        self._count = 0
        self._usual_context = self._usual_prompt = self._usual_progress = 0.0
        self._unread = 0  # what the latest step left of its prompts

    def observe(
        self, batch: Batch, slots: HostSlots, results: Sequence[SlotResult], seconds: float, since_last: float
    ) -> None:
        """A `StepObserver`."""
        counts = np.diff(batch.starts)
        lengths = slots.length[batch.slots]
        decodes = (counts <= 1) & (lengths > slots.prompt_length[batch.slots])
        reads = counts > 1
        self._unread = int((lengths[reads] - batch.positions[batch.starts[1:][reads] - 1] - 1).sum())
        if not (decoding := set(batch.slots[decodes].tolist())):
            return
        # A pipeline's steps run side by side, so there a stream waits out its whole step.
        self._seconds += seconds if self._stages > 1 else since_last
        self._progress += sum(len(result.tokens) for result in results if result.slot in decoding) / len(decoding)
        if self._progress > 0.5:  # a runtime that batches for itself returns from many steps with few tokens, or none
            self._add(_Load(len(decoding), int(lengths[decodes].sum()), int(counts[~decodes].sum())))

    def alone(self) -> float:
        """Seconds between the tokens of a stream that has the device to itself. 0 until a step has been measured."""
        return self._between_tokens(_Load(1, self._usual_context, 0))

    def among(self, streams: int) -> float:
        """The same for one of that many, with contexts like those that are running, and the prompts beside them."""
        if not self._latest:
            return 0.0
        latest = self._latest[-1].load
        rows = math.ceil(streams / self._stages)
        context = max(latest.context + (rows - latest.rows) * self._usual_context, rows * self._usual_context)
        return self._between_tokens(_Load(rows, context, max(self._usual_prompt, self._unread / _PROMPT_STEPS)))

    def refit(self) -> None:
        """Take in the latest steps now. Otherwise that is done only every so often."""
        if not self._latest:
            return
        now = self._fitted_at = self._latest[-1].at
        kept = list(self._by_size.values())
        medians = [statistics.median_low(samples) for samples in kept]
        weights = [len(one) * max(0.5 ** ((now - one[-1].at) / _HALF_LIFE), _LEAST_WEIGHT) for one in kept]
        line = _fit(_relative_loads(medians), np.array(weights))
        self._line = (line / np.median(_relative_loads(self._latest) @ line)).tolist()

    def _add(self, load: _Load) -> None:
        sample = _Sample(max(self._seconds / min(self._progress, 1), 1e-6), load, self._clock())
        context = load.context / load.rows
        size = (int(load.rows).bit_length(), int(context).bit_length() // 2, int(load.prompt).bit_length() // 2)
        self._by_size.setdefault(size, deque(maxlen=SAMPLES)).append(sample)
        self._latest.append(sample)
        self._count += 1
        share = max(1 / self._count, _SMOOTHING)
        self._usual_context += share * (context - self._usual_context)
        self._usual_prompt += share * (load.prompt - self._usual_prompt)
        self._usual_progress += share * (max(self._progress, 1) - self._usual_progress)  # above 1 with drafts
        self._seconds = self._progress = 0.0

    def _between_tokens(self, load: _Load) -> float:
        if not self._latest:
            return 0.0
        if self._latest[-1].at - self._fitted_at > _REFIT_SECONDS:
            self.refit()
        return sum(cost * part for cost, part in zip(self._line, (1, *load), strict=True)) / self._usual_progress


def _relative_loads(samples: Sequence[_Sample]) -> NDArray[np.float64]:
    """Each sample's load over its time, so that a line which fits it gives 1, and errors count in proportion."""
    loads = np.array([(1, *sample.load) for sample in samples], np.float64)
    loads /= np.array([[sample.seconds] for sample in samples])
    return loads


def _fit(loads: NDArray[np.float64], weights: NDArray[np.float64]) -> NDArray[np.float64]:
    """The costs, none of them negative, for which `loads @ costs` is nearest to 1, by weighted least squares.

    A part of the load joins only if it halves the error of those before it. Or else noise in a few short contexts
    would pass for their cost, and be multiplied by a long one.
    """
    root = np.sqrt(weights)
    scaled = loads * root[:, None]
    costs = np.zeros(loads.shape[1])
    parts: list[int] = []
    least = math.inf
    while len(parts) < len(costs):
        trials = []
        for part in [other for other in range(len(costs)) if other not in parts] if parts else [0]:
            tried = [*parts, part]
            found = np.maximum(np.linalg.lstsq(scaled[:, tried], root, rcond=None)[0], 0)
            trials.append((float(np.average((loads[:, tried] @ found - 1) ** 2, weights=weights)), tried, found))
        # Of parts that fit alike, as rows and context do while all contexts are alike, the earlier is taken.
        best = min(error for error, _, _ in trials)
        error, tried, found = next(trial for trial in trials if trial[0] <= 2 * best + 1e-9)
        if best >= least / 2 or least < 1e-6:
            break
        least, parts = error, tried
        costs[parts] = found
    return costs
