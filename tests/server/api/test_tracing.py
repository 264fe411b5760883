"""Traces, as a collector on loopback receives them."""

import logging
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import pytest
from aiohttp import test_utils, web

from slotserve.backends import StartupError
from tests.support.http import COMPLETIONS, serving, until
from tests.support.scripted import Scripted

TRACE, PARENT = "1f" * 16, "2e" * 8


@asynccontextmanager
async def http_collector(exports):
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

    async def take(request):
        exports.append(ExportTraceServiceRequest.FromString(await request.read()))
        return web.Response()

    app = web.Application()
    app.router.add_post("/v1/traces", take)
    async with test_utils.TestServer(app, host="127.0.0.1") as server:
        yield str(server.make_url("/v1/traces"))


@asynccontextmanager
async def grpc_collector(exports):
    import grpc
    from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

    class Collector(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, context):  # noqa: N802
            exports.append(request)
            return trace_service_pb2.ExportTraceServiceResponse()

    with ThreadPoolExecutor(1) as threads:
        server = grpc.server(threads)
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Collector(), server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"grpc://127.0.0.1:{port}"
        finally:
            server.stop(0).wait()


def attributes(holder):
    return {one.key: getattr(one.value, one.value.WhichOneof("value")) for one in holder.attributes}


@pytest.mark.slow
@pytest.mark.parametrize(("protocol", "collector"), [("", grpc_collector), ("http/protobuf", http_collector)])
async def test_each_request_is_a_span_of_its_callers_trace(plain_model, monkeypatch, caplog, protocol, collector):
    for name in [name for name in os.environ if name.startswith("OTEL_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", protocol)
    caplog.set_level(logging.INFO, "slotserve")
    exports = []
    backend = Scripted(plain_model, "a")
    async with collector(exports) as url, serving(plain_model, backend, otlp_traces_endpoint=url) as api:
        for sampled in ("01", "00"):
            headers = {"traceparent": f"00-{TRACE}-{PARENT}-{sampled}", "X-Request-Id": f"id-{sampled}"}
            await api.post(COMPLETIONS, prompt="secret", max_tokens=3, headers=headers)
        await api.error(COMPLETIONS, model="secret", prompt="a", status=404)
        await api.session.get("/health")
        await until(lambda: not api.server.state.open_requests)

    resources = [resource for export in exports for resource in export.resource_spans]
    served, refused = (span for resource in resources for scope in resource.scope_spans for span in scope.spans)
    assert attributes(resources[0].resource)["service.name"] == "slotserve"
    assert (served.name, served.trace_id.hex(), served.parent_span_id.hex()) == (f"POST {COMPLETIONS}", TRACE, PARENT)
    assert served.start_time_unix_nano < served.end_time_unix_nano
    facts = attributes(served)
    assert (facts["gen_ai.usage.output_tokens"], facts["slotserve.request_id"]) == (3, "id-01")
    assert f"span_id={served.span_id.hex()}" in caplog.text
    assert (refused.parent_span_id, attributes(refused)["slotserve.code"]) == (b"", "model_not_found")
    assert "secret" not in str(exports)


async def test_without_the_extra_start_up_says_what_to_install(plain_model, monkeypatch):
    monkeypatch.setitem(sys.modules, "slotserve.server.api.tracing", None)
    with pytest.raises(StartupError, match=r"slotserve\[otel\]"):
        await serving(plain_model, Scripted(plain_model, "a"), otlp_traces_endpoint="http://127.0.0.1:1").__aenter__()
