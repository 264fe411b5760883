import pytest

from tests.support.http import CHAT, COMPLETIONS, HI

LONG = [{"role": "user", "content": "cat " * 9000}]


@pytest.mark.parametrize("stream", [False, True])
async def test_an_over_long_prompt_is_refused_before_any_event(api, stream):
    error = await api.error(CHAT, messages=LONG, stream=stream)
    assert "9031 tokens" in error["message"]
    assert "8192" in error["message"]
    assert "max_tokens" not in error["message"]


@pytest.mark.parametrize(
    ("param", "value"),
    [
        ("messages", []),
        ("messages", [{"role": "wizard", "content": "Hi"}]),
        ("messages", [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]),
        ("logit_bias", {"49152": 5}),
        ("logit_bias", {"cat": 5}),
        ("stop_token_ids", [49152]),
        ("stop_token_ids", [2**70]),
        ("temperature", "hot"),
        ("temperature", -0.1),
        ("max_tokens", 8192),
        ("max_tokens", -1),
        ("n", 0),
        ("n", 10**9),
        ("stop", [""]),
        ("stop", ["x"] * 65),
        ("stop", "x" * 513),
        ("top_logprobs", 3),
        ("top_logprobs", 21),
        ("chat_template_kwargs", {"messages": []}),
        ("modalities", ["audio"]),
        ("bad_words", [""]),
    ],
)
async def test_a_bad_chat_field_is_named(api, param, value):
    error = await api.error(CHAT, **{"messages": HI, "stream": True, param: value})
    assert (error["param"], error["type"]) == (param, "invalid_request_error")


@pytest.mark.parametrize(
    "prompt",
    ["", [], [[]], [49152], [-1], [2**70], ["a", 1], None, "x" * 10**6, ["a"] * 129],
    ids=lambda p: str(p)[:12],
)
async def test_a_bad_prompt_is_named(api, prompt):
    assert (await api.error(COMPLETIONS, prompt=prompt))["param"] == "prompt"


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b'{"prompt": "\\ud800"}', "not valid JSON"),
        (b'{"prompt": "a", "temperature": NaN}', "not valid JSON"),
        (b"[]", "Expected `object`"),
        (b'{"prompt": "a", "x": ' + b"[" * 70 + b"]" * 70 + b"}", "nested"),
        (b"[" * 100_000, "nested"),
    ],
    ids=lambda value: str(value[:30]),
)
async def test_a_body_that_is_not_a_json_object(api, data, problem):
    async with api.session.post(COMPLETIONS, data=data) as response:
        assert response.status == 400
        assert problem in (await response.json())["error"]["message"]


async def test_other_failures_have_openais_shape(api):
    assert (await api.error(CHAT, status=404, messages=HI, model="other"))["code"] == "model_not_found"
    await api.error("/v1/nowhere", status=404)
    await api.error("/v1/models", status=405)
    assert "8388608" in (await api.error(COMPLETIONS, status=413, prompt="x" * 9 * 2**20))["message"]


@pytest.mark.parametrize(
    "extreme",
    [
        {"temperature": 1e-30, "top_p": 0, "seed": -(2**63)},
        {"temperature": 1e6, "top_k": 2**62, "seed": 2**64 - 1},
        {"temperature": 1e-5, "repetition_penalty": 1e-6, "min_p": 1},
        {"repetition_penalty": 1e6, "frequency_penalty": -2, "presence_penalty": 2, "priority": -(2**62)},
        {"logit_bias": dict.fromkeys(map(str, range(1024)), -100), "stop_token_ids": list(range(256)), "min_tokens": 3},
    ],
)
async def test_extreme_but_legal_values_work(api, extreme):
    reply = await api.post(CHAT, messages=[{"role": "user", "content": ""}], max_tokens=3, ignore_eos=True, **extreme)
    assert reply["usage"]["completion_tokens"] == 3
