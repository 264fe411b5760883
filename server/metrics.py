"""Prometheus metrics, under vLLM's names wherever it has the same measure."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from .engine import Engine
from .engine.host_cache import HostCache
from .engine.job import MAX_ADAPTERS

SECONDS = [base * 10.0**power for power in range(-3, 3) for base in (1, 2.5, 5)]
_TOKENS = [base * 10**power for power in range(6) for base in (1, 2, 5)]


class _Labels(NamedTuple):
    model_name: str
    backend: str


class Metrics:
    """A registry, which several models can share. Each has its own labels in the same families."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.http_requests = Counter(
            "slotserve:http_requests", "Requests answered.", ["route", "status"], registry=self.registry
        )
        self.declined_requests = Counter(
            "slotserve:declined_requests",
            "Requests sent on for the target's sake.",
            _Labels._fields,
            registry=self.registry,
        )
        self.expected_itl = Gauge(
            "slotserve:expected_itl_seconds", "Between a new stream's tokens.", _Labels._fields, registry=self.registry
        )
        self._engines = _EngineCollector()
        self.registry.register(self._engines)
        self._families = _Families(self.registry)

    def attach(
        self, model_name: str, backend_name: str, engine: Engine, adapters_in_use: Callable[[], list[str]]
    ) -> "RequestMetrics":
        """Report a loaded model's engine from now on, and give what its requests are to be recorded in."""
        labels = _Labels(model_name, backend_name)
        self._engines.models[labels] = (engine, adapters_in_use)
        return RequestMetrics(self._families, labels)

    def attach_host_cache(self, model_name: str, backend_name: str, cache: HostCache) -> None:
        self._engines.host_caches[_Labels(model_name, backend_name)] = cache


class _Families:
    """Creates each family of request metrics when the first model asks for it."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._registry = registry
        self._counters: dict[str, Counter] = {}
        self._histograms: dict[str, Histogram] = {}

    def counter(self, name: str, description: str, *more_labels: str) -> Counter:
        if name not in self._counters:
            labels = [*_Labels._fields, *more_labels]
            self._counters[name] = Counter(f"vllm:{name}", description, labels, registry=self._registry)
        return self._counters[name]

    def histogram(self, name: str, description: str, buckets: list[float] | list[int]) -> Histogram:
        if name not in self._histograms:
            self._histograms[name] = Histogram(
                f"vllm:{name}", description, _Labels._fields, registry=self._registry, buckets=buckets
            )
        return self._histograms[name]


class RequestMetrics:
    """Records one model's requests. Each of a request's choices counts as a request here."""

    def __init__(self, families: _Families, labels: _Labels) -> None:
        def counter(name: str, description: str) -> Counter:
            return families.counter(name, description).labels(*labels)

        def histogram(name: str, description: str, buckets: list[float] | list[int]) -> Histogram:
            return families.histogram(name, description, buckets).labels(*labels)

        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens, cached or not.")
        self._generation_tokens = counter("generation_tokens", "Tokens generated.")
        self._cache_queries = counter("prefix_cache_queries", "Prompt tokens looked for in the prefix cache.")
        self._cache_hits = counter("prefix_cache_hits", "Prompt tokens found in the prefix cache.")
        self._queued = histogram("request_queue_time_seconds", "From arrival to a slot.", SECONDS)
        self._first_token = histogram("time_to_first_token_seconds", "From arrival to the first token.", SECONDS)
        self._between_tokens = histogram("inter_token_latency_seconds", "Between a stream's outputs.", SECONDS)
        self._end_to_end = histogram("e2e_request_latency_seconds", "From arrival to the last token.", SECONDS)
        self._prompt_lengths = histogram("request_prompt_tokens", "Tokens in a prompt.", _TOKENS)
        self._reply_lengths = histogram("request_generation_tokens", "Tokens in a finished reply.", _TOKENS)
        ended = families.counter("request_success", "Requests ended.", "finished_reason")
        self._ended = {reason: ended.labels(*labels, reason) for reason in ("stop", "length", "abort")}

    def scheduled(self, seconds: float) -> None:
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


class _Reading(NamedTuple):
    kind: type[GaugeMetricFamily] | type[CounterMetricFamily]
    name: str
    description: str
    value: float
    more_labels: dict[str, str] | None = None


class _EngineCollector(Collector):
    """Reads the engines when scraped, so that their loops record nothing."""

    def __init__(self) -> None:
        self.models: dict[_Labels, tuple[Engine, Callable[[], list[str]]]] = {}
        self.host_caches: dict[_Labels, HostCache] = {}

    def collect(self) -> Iterator[Metric]:
        families: dict[str, GaugeMetricFamily | CounterMetricFamily] = {}
        for model, (engine, adapters_in_use) in self.models.items():
            for reading in (*_read(engine, adapters_in_use()), *_read_host_cache(self.host_caches.get(model))):
                labels = model._asdict() | (reading.more_labels or {})
                if reading.name not in families:
                    families[reading.name] = reading.kind(reading.name, reading.description, labels=list(labels))
                families[reading.name].add_metric(list(labels.values()), reading.value)
        yield from families.values()


def _read_host_cache(cache: HostCache | None) -> list[_Reading]:
    if cache is None:
        return []
    gauge = partial(_Reading, GaugeMetricFamily)
    counter = partial(_Reading, CounterMetricFamily)
    return [
        gauge("slotserve:host_cache_bytes", "What the host's tier of the prefix cache holds.", cache.used),
        gauge("slotserve:host_cache_capacity_bytes", "What it may hold.", cache.capacity),
        counter("slotserve:host_cache_stored_bytes", "What has been copied into it.", cache.stored_bytes),
        counter("slotserve:host_cache_hit_tokens", "Tokens that it has brought back.", cache.hit_tokens),
        counter("slotserve:host_cache_failures", "Copies, either way, that failed.", cache.failures),
    ]


def _read(engine: Engine, adapters_in_use: list[str]) -> list[_Reading]:
    gauge = partial(_Reading, GaugeMetricFamily)
    counter = partial(_Reading, CounterMetricFamily)
    scheduler = engine.scheduler
    stats = engine.stats
    # Routers multiply these two to learn how many tokens fit. A smaller group holds only each sequence's window.
    blocks = max((group.blocks for group in engine.limits.cache_groups), default=0)
    sizes = {"block_size": str(engine.limits.block_size), "num_gpu_blocks": str(blocks)}
    in_use = ",".join(adapters_in_use)
    adapters = {"max_lora": str(MAX_ADAPTERS), "running_lora_adapters": in_use, "waiting_lora_adapters": ""}
    return [
        gauge("vllm:num_requests_running", "Sequences that hold a slot.", len(scheduler.running)),
        gauge("vllm:num_requests_waiting", "Sequences that wait for one.", len(scheduler.waiting)),
        gauge("vllm:kv_cache_usage_perc", "The share of KV blocks in use, from 0 to 1.", scheduler.cache.usage),
        gauge("vllm:cache_config_info", "The KV cache's shape.", 1, sizes),
        counter("vllm:num_preemptions", "Sequences sent back to wait.", scheduler.preemptions),
        gauge("vllm:lora_requests_info", "The adapters in use; the value is the time.", time.time(), adapters),
        counter("vllm:spec_decode_num_accepted_tokens", "Draft tokens kept.", stats.accepted_drafts),
        counter("slotserve:steps", "Steps run.", stats.steps),
        counter("slotserve:step_seconds", "Time spent in steps.", stats.step_seconds),
        counter("slotserve:step_gap_seconds", "Time between steps while work waited.", stats.gap_seconds),
    ]
