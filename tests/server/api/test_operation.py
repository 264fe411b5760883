import logging

import openapi_spec_validator
from prometheus_client.parser import text_string_to_metric_families

from slotserve.server.api import bodies
from slotserve.server.api.app import ROUTES
from tests.support.http import CHAT, COMPLETIONS, HI, serving, until
from tests.support.scripted import Scripted

PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,content-type"}


async def test_every_route_but_the_probes_needs_a_key(real_model):
    async with serving(real_model, Scripted(real_model, "a"), api_key=["one", "twö"]) as api:
        answered = set()
        for route in ROUTES:
            for headers in ({}, {"Authorization": "Bearer on"}, {"Authorization": "Basic one"}, {"X-Api-Key": "é"}):
                response = await api.session.request("POST" if route.body else "GET", route.path, headers=headers)
                answered |= set() if response.status == 401 else {route.path}
        for headers in ({"Authorization": "bearer one"}, {"X-Api-Key": "twö"}):
            await api.post(CHAT, messages=HI, max_tokens=1, headers=headers)
    probes = {"/health", "/livez", "/metrics", "/get_server_info", "/kv_event_sources"}
    assert answered == probes | {"/", "/openapi.json", "/version"}


async def test_cors_is_off_unless_asked_for(api, real_model):
    ours, theirs = {"Origin": "https://ours.example"}, {"Origin": "https://theirs.example"}
    assert "Access-Control-Allow-Origin" not in (await api.session.options(CHAT, headers=ours | PREFLIGHT)).headers

    async with serving(real_model, Scripted(real_model, "a"), allowed_origins=[ours["Origin"]], api_key=["k"]) as api:
        preflight = await api.session.options(CHAT, headers=ours | PREFLIGHT)
        assert (preflight.status, preflight.headers["Access-Control-Allow-Headers"]) == (
            204,
            "authorization, content-type",
        )
        body = {"messages": HI, "max_tokens": 1, "stream": True}
        for headers, status in ((ours, 401), (ours | {"X-Api-Key": "k"}, 200), (theirs | {"X-Api-Key": "k"}, 200)):
            response = await api.session.post(CHAT, json=body, headers=headers)
            allowed = ours["Origin"] if headers["Origin"] == ours["Origin"] else None
            assert (response.status, response.headers.get("Access-Control-Allow-Origin")) == (status, allowed)


async def test_one_log_line_a_request_with_its_id_and_none_of_its_text(real_model, caplog, monkeypatch):
    monkeypatch.setattr(bodies, "_warnings", set())  # other tests in this process may have filled it
    async with serving(real_model, Scripted(real_model, "a")) as api:
        caplog.set_level(logging.INFO, "slotserve")
        body = {"prompt": "my secret", "max_tokens": 2, "stream": True, "from_a_router\n": 1}
        given = await api.session.post(COMPLETIONS, json=body, headers={"X-Request-Id": "trace-1"})
        await given.read()
        odd = await api.session.post(COMPLETIONS, json=body, headers={"X-Request-Id": "a secret b"})
        await odd.read()
        await api.session.get("/health")
        lost = await api.session.get("/secret%0Aline")
        await until(lambda: not api.server.state.open_requests)
    warning, first, second, third = caplog.messages
    assert warning == "ignoring the unknown request field 'from_a_router\\n'"
    assert given.headers["X-Request-Id"] == "trace-1"
    assert first.startswith("trace-1 /v1/completions 200 ")
    assert first.endswith("prompt=2 cached=0 output=2 finish=length")
    assert second.startswith(odd.headers["X-Request-Id"])
    assert third.startswith(f"{lost.headers['X-Request-Id']} unknown 404")
    assert "secret" not in caplog.text


async def test_metrics_count_what_happened(real_model):
    async with serving(real_model, Scripted(real_model, "a", delay=0.005), served_model_name='odd "name"') as api:
        for _ in range(2):
            await api.post(COMPLETIONS, prompt=[7] * 20, max_tokens=5)
        await api.error(COMPLETIONS, prompt="")
        held = await api.session.post(COMPLETIONS, json={"prompt": "a", "stream": True, "max_tokens": 8000})
        busy = await scrape(api)
        held.close()
        await until(lambda: not api.scheduler.running)
        idle = await scrape(api)
    assert (
        busy["vllm:num_requests_running"],
        idle["vllm:num_requests_running"],
        idle["vllm:num_requests_waiting"],
    ) == (1, 0, 0)
    assert (busy["vllm:kv_cache_usage_perc"] > 0, idle["vllm:kv_cache_usage_perc"]) == (True, 0)
    assert (idle["vllm:prompt_tokens_total"], idle["vllm:prefix_cache_hits_total"]) == (41, 16)
    assert (idle["vllm:request_success_total length"], idle["vllm:request_success_total abort"]) == (2, 1)
    assert (idle["vllm:time_to_first_token_seconds_count"], idle["slotserve:http_requests_total 400"]) == (3, 1)
    assert idle["vllm:generation_tokens_total"] > 10
    assert idle["vllm:inter_token_latency_seconds_count"] > 0


async def scrape(api):
    text = await (await api.session.get("/metrics")).text()
    return {
        f"{sample.name} {sample.labels.get('finished_reason') or sample.labels.get('status', '')}".strip(): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


async def test_the_openapi_description_is_valid_and_complete(api):
    description = await (await api.session.get("/openapi.json")).json()
    openapi_spec_validator.validate(description)
    assert len(description["paths"]) == len(ROUTES)
    assert "min_p" in description["components"]["schemas"]["ChatBody"]["properties"]
