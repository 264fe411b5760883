"""OpenTelemetry traces: a span for each request. Imported only with --otlp-traces-endpoint."""

import os
import time
from collections.abc import Mapping
from importlib.metadata import version

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from ...backends import StartupError
from .request_log import Ended

_EXPORT_SECONDS = 3  # so that a collector that is down does not hold up the exit for long
# The semantic conventions' names for the log's fields.
_ATTRIBUTES = {
    "prompt": "gen_ai.usage.input_tokens",
    "cached": "gen_ai.usage.cache_read.input_tokens",
    "output": "gen_ai.usage.output_tokens",
}


class Tracer:
    def __init__(self, endpoint: str, model: str) -> None:
        self._model = model
        ours = Resource({"service.name": "slotserve", "service.version": version("slotserve")})
        theirs = Resource.create()  # from OTEL_SERVICE_NAME and OTEL_RESOURCE_ATTRIBUTES
        is_named = not str(theirs.attributes["service.name"]).startswith("unknown_service")
        resource = ours.merge(theirs) if is_named else theirs.merge(ours)
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("slotserve")

    def record(self, ended: Ended, headers: Mapping[str, str]) -> dict[str, str]:
        """Add the span of a request that has just ended. Gives its ids, for the log."""
        carrier = {name: headers[name] for name in ("traceparent", "tracestate") if name in headers}
        attributes = {
            "http.request.method": ended.method,
            "http.route": ended.route,
            "http.response.status_code": ended.status,
            "gen_ai.request.model": self._model,
            "slotserve.request_id": ended.id,
            **{_ATTRIBUTES.get(name, f"slotserve.{name}"): value for name, value in ended.outcome.items()},
        }
        end = time.time_ns()
        span = self._tracer.start_span(
            f"{ended.method} {ended.route}",
            TraceContextTextMapPropagator().extract(carrier),
            SpanKind.SERVER,
            attributes,
            start_time=end - int(ended.seconds * 1e9),
        )
        if ended.final_status >= 500 and ended.has_failed:
            span.set_status(StatusCode.ERROR)
        span.end(end)
        ids = span.get_span_context()
        return {"trace_id": f"{ids.trace_id:032x}", "span_id": f"{ids.span_id:016x}"} if ids.is_valid else {}

    def close(self) -> None:
        """Send what is left. It blocks."""
        self._provider.shutdown()


def _exporter(endpoint: str) -> SpanExporter:
    variables = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
    protocol = next(filter(None, map(os.environ.get, variables)), "grpc")  # as in vLLM
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter(endpoint, insecure=not endpoint.startswith("https:"), timeout=_EXPORT_SECONDS)
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter(endpoint, timeout=_EXPORT_SECONDS)
    raise StartupError(f"{variables[0]} must be grpc or http/protobuf, and is {protocol!r}")
