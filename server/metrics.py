"""Prometheus metrics, under vLLM's names wherever it has the same measure."""

import time
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from .engine import Engine
from .engine.job import MAX_ADAPTERS
from .watchdog import WatchedBackend

_SECONDS = [base * 10.0**power for power in range(-3, 3) for base in (1, 2.5, 5)]
_TOKENS = [base * 10**power for power in range(6) for base in (1, 2, 5)]


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.http_requests = Counter(
            "slotserve:http_requests", "Requests answered.", ["route", "status"], registry=self.registry
        )

    def attach(
        self,
        model_name: str,
        backend_name: str,
        engine: Engine,
        backend: WatchedBackend,
        adapters_in_use: Callable[[], list[str]],
    ) -> "RequestMetrics":
        labels = {"model_name": model_name, "backend": backend_name}
        self.registry.register(_EngineCollector(labels, engine, backend, adapters_in_use))
        return RequestMetrics(labels, self.registry)


class RequestMetrics:
    """Each of a request's choices counts as a request here."""

    def __init__(self, labels: dict[str, str], registry: CollectorRegistry) -> None:
        def counter(name: str, description: str) -> Counter:
            return Counter(f"vllm:{name}", description, list(labels), registry=registry).labels(**labels)

        def histogram(name: str, description: str, buckets: list[float] | list[int]) -> Histogram:
            return Histogram(f"vllm:{name}", description, list(labels), registry=registry, buckets=buckets).labels(
                **labels
            )

        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens, cached or not.")
        self._generation_tokens = counter("generation_tokens", "Tokens generated.")
        self._cache_queries = counter("prefix_cache_queries", "Prompt tokens looked for in the prefix cache.")
        self._cache_hits = counter("prefix_cache_hits", "Prompt tokens found in the prefix cache.")
        self._queued = histogram("request_queue_time_seconds", "From arrival to a slot.", _SECONDS)
        self._first_token = histogram("time_to_first_token_seconds", "From arrival to the first token.", _SECONDS)
        self._between_tokens = histogram("inter_token_latency_seconds", "Between a stream's outputs.", _SECONDS)
        self._end_to_end = histogram("e2e_request_latency_seconds", "From arrival to the last token.", _SECONDS)
        self._prompt_lengths = histogram("request_prompt_tokens", "Tokens in a prompt.", _TOKENS)
        self._reply_lengths = histogram("request_generation_tokens", "Tokens in a finished reply.", _TOKENS)
        ended = Counter("vllm:request_success", "Requests ended.", [*labels, "finished_reason"], registry=registry)
        self._ended = {reason: ended.labels(**labels, finished_reason=reason) for reason in ("stop", "length", "abort")}

    def seated(self, seconds: float) -> None:
        self._queued.observe(seconds)

    def first_tokens(self, count: int, seconds: float, prompt_tokens: int, cached_tokens: int) -> None:
        self._generation_tokens.inc(count)
        self._first_token.observe(seconds)
        self._prompt_tokens.inc(prompt_tokens)
        self._prompt_lengths.observe(prompt_tokens)
        self._cache_queries.inc(prompt_tokens)
        self._cache_hits.inc(cached_tokens)

    def more_tokens(self, count: int, seconds: float) -> None:
        self._generation_tokens.inc(count)
        self._between_tokens.observe(seconds)

    def finished(self, reason: str, seconds: float, tokens: int) -> None:
        self._ended["length" if reason == "length" else "stop"].inc()
        self._end_to_end.observe(seconds)
        self._reply_lengths.observe(tokens)

    def aborted(self, count: int) -> None:
        self._ended["abort"].inc(count)


class _EngineCollector(Collector):
    """Reads the engine when scraped, so that the loop records nothing."""

    def __init__(
        self, labels: dict[str, str], engine: Engine, backend: WatchedBackend, adapters_in_use: Callable[[], list[str]]
    ) -> None:
        self._labels, self._engine, self._backend = labels, engine, backend
        self._adapters_in_use = adapters_in_use

    def collect(self) -> Iterator[Metric]:
        scheduler, limits, backend = self._engine.scheduler, self._engine.limits, self._backend
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        blocks = min((group.blocks for group in limits.cache_groups), default=0)
        sizes = {"block_size": str(limits.block_size), "num_gpu_blocks": str(blocks)}
        in_use = ",".join(self._adapters_in_use())
        adapters = {"max_lora": str(MAX_ADAPTERS), "running_lora_adapters": in_use, "waiting_lora_adapters": ""}
        readings = [
            (gauge, "vllm:num_requests_running", "Sequences that hold a slot.", len(scheduler.running), {}),
            (gauge, "vllm:num_requests_waiting", "Sequences that wait for one.", len(scheduler.waiting), {}),
            (
                gauge,
                "vllm:kv_cache_usage_perc",
                "The share of KV blocks in use, from 0 to 1.",
                scheduler.cache.usage,
                {},
            ),
            (gauge, "vllm:cache_config_info", "The KV cache's shape.", 1, sizes),
            (counter, "vllm:num_preemptions", "Sequences sent back to wait.", scheduler.preemptions, {}),
            (gauge, "vllm:lora_requests_info", "The adapters in use; the value is the time.", time.time(), adapters),
            (counter, "vllm:spec_decode_num_accepted_tokens", "Draft tokens kept.", backend.accepted_drafts, {}),
            (counter, "slotserve:steps", "Steps run.", backend.steps, {}),
            (counter, "slotserve:step_seconds", "Time spent in steps.", backend.step_seconds, {}),
            (counter, "slotserve:step_gap_seconds", "Time between steps while work waited.", backend.gap_seconds, {}),
        ]
        for kind, name, description, value, extra in readings:
            labels = self._labels | extra
            family = kind(name, description, labels=list(labels))
            family.add_metric(list(labels.values()), value)
            yield family
