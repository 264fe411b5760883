"""What a worker reports of its transfers."""

from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from ..metrics import SECONDS
from ..service import Model
from .wire import Reason

_LABELS = ("model_name", "backend")


class TransferMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, description: str, *more_labels: str) -> Counter:
            return Counter(name, description, [*_LABELS, *more_labels], registry=registry)

        self.queries = counter("vllm:external_prefix_cache_queries", "Uncached prompt tokens that came with a ticket.")
        self.hits = counter("vllm:external_prefix_cache_hits", "Prompt tokens that a peer's KV spared.")
        self.fetches = counter("slotserve:kv_fetches", "Prompts that came with a ticket.", "outcome")
        self.bytes = counter("slotserve:kv_transfer_bytes", "KV sent to peers, and received.", "direction")
        self.seconds = Histogram(
            "slotserve:kv_fetch_seconds", "A prompt's wait for a peer.", _LABELS, registry=registry, buckets=SECONDS
        )
        self.offers = Gauge("slotserve:kv_offers", "Prompts on offer to peers.", _LABELS, registry=registry)
        self.lapsed = counter("slotserve:kv_offers_lapsed", "Offers that no peer came for in time.")

    def attach(self, model: Model) -> None:
        """Start a model's series at zero, so that a rate sees the first of each event."""
        labels = labels_of(model)
        for family in (self.queries, self.hits, self.seconds, self.offers, self.lapsed):
            family.labels(*labels)
        for outcome in ("fetched", "unneeded", *get_args(Reason)):
            self.fetches.labels(*labels, outcome)
        for direction in ("sent", "received"):
            self.bytes.labels(*labels, direction)


def labels_of(model: Model) -> tuple[str, str]:
    return model.name, model.backend_name
