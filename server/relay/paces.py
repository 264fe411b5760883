"""What the relay has heard of the workers' pace, which it passes on so that each can tell whether to decline.

It is only hearsay, and soon forgotten. A relay that has just started serves every request without it.
"""

import math
import time
from collections import Counter
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from ..pace import DECLINED, REPORT_HEADER, Outlook, Report

_MAX_WORKERS = 256  # that are remembered
_PASSED_ON = 4  # of each model's workers, the best
_MAX_PASSED_ON = 32  # of all models', so that they fit in a header
# Seconds for which a report's parts are believed.
_PACE_SECONDS = 3.0
_BACKLOG_SECONDS = 15.0
_WORKER_SECONDS = 60.0
# Exploring where there is nobody else opens the fleet's last circuit breaker for a moment, so it is done ever less.
_FIRST_REST, _LONGEST_REST = 60.0, 3600.0
# A request insists after this many declines by one worker, which is past vllm-router's default threshold of 10.
MAX_DECLINES = 12
MAX_SEARCH_SECONDS = 5.0


class Paces:
    """The latest report of each worker that took its latest request."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.clock = clock
        self._reports: dict[str, tuple[Report, float]] = {}  # by worker, with when it came; oldest first
        self._explores_from = -math.inf
        self._rest = _FIRST_REST

    def outlook(self) -> Outlook:
        """For a request that is about to be sent. It takes one off a backlog, so slow workers get no more."""
        now = self.clock()
        current = [one for report, at in self._reports.values() if (one := _aged(report, now - at))]
        listed: Counter[str] = Counter()
        best = []
        for report in sorted(current, key=lambda one: (not one.can_meet_target, one.backlog > 0, one.pace)):
            listed[report.model] += 1
            if listed[report.model] <= _PASSED_ON:
                best.append(report)
        if behind := [report for report in current if report.backlog]:
            self._relieve(max(behind, key=lambda one: (one.can_meet_target, one.backlog)))
        return Outlook(tuple(best[:_MAX_PASSED_ON]), explores=now >= self._explores_from)

    def note(self, report: Report, *, declined: bool) -> None:
        """A worker that declines is about to be passed over by the router, so no other may count on it."""
        self._reports.pop(report.worker, None)
        if not declined:
            self._reports[report.worker] = report, self.clock()
            if len(self._reports) > _MAX_WORKERS:
                del self._reports[next(iter(self._reports))]
        if report.can_meet_target:
            self._rest = _FIRST_REST
            if declined:  # for a worker that is known, which must not decline in turn to look for this one
                self._explores_from = max(self._explores_from, self.clock() + _PACE_SECONDS)

    def forget(self) -> None:
        """A declined request found nobody else, so the workers that were heard of may be gone."""
        self._reports.clear()
        if self.clock() >= self._explores_from:
            self._explores_from = self.clock() + self._rest
            self._rest = min(4 * self._rest, _LONGEST_REST)

    def _relieve(self, report: Report) -> None:
        pace = report.pace if report.backlog > 1 else report.idle_pace
        at = self._reports[report.worker][1]
        self._reports[report.worker] = replace(report, backlog=report.backlog - 1, pace=pace), at


def _aged(report: Report, age: float) -> Report | None:
    """A worker that has not been heard from has had no new requests, so it is taken to have finished its old ones."""
    if age > _WORKER_SECONDS:
        return None
    if age > (_BACKLOG_SECONDS if report.backlog else _PACE_SECONDS):
        return replace(report, pace=report.idle_pace, backlog=0)
    return report


class Search:
    """One request's search for a worker that takes it. It ends by insisting, so it never ends in a decline."""

    def __init__(self, paces: Paces) -> None:
        self._paces = paces
        self._declines: Counter[str] = Counter()  # by worker, since the request was last taken
        self._began = 0.0
        self._insists = False

    def marked(self, headers: Mapping[str, str]) -> dict[str, str]:
        """The headers of the next attempt."""
        outlook = Outlook() if self._insists else self._paces.outlook()
        return {**headers, "baggage": ",".join(filter(None, [headers.get("baggage"), outlook.as_baggage()]))}

    def was_declined(self, status: int, headers: Mapping[str, str]) -> bool:
        """Note an attempt's answer. If it is a decline, ask again at once: nothing has failed."""
        report = Report.decode(headers.get(REPORT_HEADER))
        declined = status == DECLINED and not self._insists
        if report:
            self._paces.note(report, declined=declined)
        if declined and report:
            self._count(report.worker)
            return True
        if status < 500:
            self._declines.clear()
            self._insists = False
        elif self._declines and status == 503 and headers.get("Content-Type", "").startswith("text/plain"):
            self._give_up()  # the router itself says that it has no worker left
        return False

    def _count(self, worker: str) -> None:
        if not self._declines:
            self._began = self._paces.clock()
        self._declines[worker] += 1
        if self._declines[worker] >= MAX_DECLINES or self._paces.clock() - self._began > MAX_SEARCH_SECONDS:
            self._give_up()

    def _give_up(self) -> None:
        self._declines.clear()
        self._insists = True
        self._paces.forget()
