"""Declines a request that would miss the target time between tokens, in the way that moves it to another worker."""

import math
import time
from collections.abc import Callable

from aiohttp import web

from ..metrics import Metrics
from ..pace import DECLINED, Outlook
from ..service import Model, Request
from ..service.pacing import Pacer
from .errors import DeclinedError

_RETRIED_ROUTES = ("/v1/chat/completions", "/v1/completions")  # vllm-router retries no others that generate
_PATIENCE = 0.2  # seconds for which one request is declined; by default that covers vllm-router's first three attempts
_MEMORY_SECONDS = 10.0
_MAX_REMEMBERED = 4096
_IN_VAIN = 3  # requests that must have come back, and more than two thirds of those remembered, before it stops


class Gate:
    """One model's."""

    def __init__(self, model: Model, target_ms: float, metrics: Metrics) -> None:
        self.pacer = Pacer(model.name, model.engine, model.admission, target_ms / 1000)
        self._returns = Returns()
        self._declined = metrics.declined_requests.labels(model.name, model.backend_name)
        metrics.expected_itl.labels(model.name, model.backend_name).set_function(self.pacer.between_tokens)

    def check(self, http: web.Request, request: Request, fingerprint: int) -> None:
        """Raise `DeclinedError`, or else admit the request before anything else runs, so that the next one sees it."""
        if request.embed or request.sampling.get("max_tokens") in (0, 1):  # no time lies between their tokens
            return
        outlook = Outlook.from_baggage(http.headers.getall("baggage", ()))
        if outlook is None and http.path not in _RETRIED_ROUTES:
            return
        sequences = request.n * len(request.inputs)
        if self.pacer.declines(sequences, outlook) and (outlook is not None or self._returns.may_decline(fingerprint)):
            self._declined.inc()
            # Only a relay can tell whether there is another worker, so only for a relay is a circuit breaker tripped.
            raise DeclinedError(429 if outlook is None else DECLINED, self.pacer.target)


class Returns:
    """With no relay to insist, a request insists by coming back."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._declined: dict[int, float] = {}  # when each first was, oldest first
        self._returned: set[int] = set()  # those of them that were taken in the end
        self._resumes_at = -math.inf

    def may_decline(self, fingerprint: int) -> bool:
        now = self._clock()
        if now < self._resumes_at:
            return False
        while self._declined and now - self._declined[oldest := next(iter(self._declined))] > _MEMORY_SECONDS:
            del self._declined[oldest]
            self._returned.discard(oldest)
        if fingerprint not in self._declined and len(self._declined) == _MAX_REMEMBERED:
            return False
        if now - self._declined.setdefault(fingerprint, now) < _PATIENCE:
            return True
        self._returned.add(fingerprint)
        if len(self._returned) >= _IN_VAIN and 3 * len(self._returned) > 2 * len(self._declined):
            self._resumes_at = now + _MEMORY_SECONDS  # nobody else takes them, so declining only delays them
        return False
