import asyncio
import json
import re

import jsonschema
import pydantic
import pytest

from tests.support.checkpoints import REAL_MODEL
from tests.support.http import CHAT, COMPLETIONS, HI, serving

WITH_REFERENCES = {
    "$defs": {"point": {"type": "object", "properties": {"x": {"enum": [1, 2, "é"]}}, "required": ["x"]}},
    "type": "object",
    "properties": {"points": {"type": "array", "items": {"$ref": "#/$defs/point"}, "minItems": 1, "maxItems": 3}},
    "required": ["points"],
    "additionalProperties": False,
}
WITH_REFERENCES["$defs"]["point"]["additionalProperties"] = False


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}


def contents(reply):
    assert {choice["finish_reason"] for choice in reply["choices"]} == {"stop"}
    return [choice["message"]["content"] for choice in reply["choices"]]


def test_the_official_clients_parse(client):
    class City(pydantic.BaseModel):
        name: str = pydantic.Field(max_length=20)
        is_capital: bool

    messages = [{"role": "user", "content": "Describe Paris in JSON."}]
    reply = client.chat.completions.parse(model=REAL_MODEL, messages=messages, response_format=City, temperature=0)
    assert reply.choices[0].message.parsed.name == "Paris"


async def test_json_object(api):
    body = {
        "messages": [{"role": "user", "content": "Give one key and value."}],
        "temperature": 0,
        "logit_bias": {"23597": 3},
    }
    (content,) = contents(await api.post(CHAT, **body, response_format={"type": "json_object"}, max_tokens=100))
    assert isinstance(json.loads(content), dict)


async def test_a_custom_tools_regex_is_enforced_on_both_apis(api):
    grammar = {"syntax": "regex", "definition": r'x\d{2}"|y-[ab]'}
    tool = {"type": "custom", "custom": {"name": "code", "format": {"type": "grammar", "grammar": grammar}}}
    reply = await api.post(CHAT, messages=HI, tools=[tool], tool_choice={"type": "custom", "custom": {"name": "code"}})
    assert re.fullmatch(grammar["definition"], reply["choices"][0]["message"]["tool_calls"][0]["custom"]["input"])
    tool = {"type": "custom", "name": "code", "format": {"type": "grammar", **grammar}}
    reply = await api.post("/v1/responses", input="Hi", tools=[tool], tool_choice={"type": "custom", "name": "code"})
    assert re.fullmatch(grammar["definition"], reply["output"][0]["input"])


async def test_anthropics_beta_field_for_a_format_is_enforced(api):
    form = {"type": "json_schema", "schema": {"const": {"a": 1}}}
    reply = await api.post("/v1/messages", messages=HI, max_tokens=20, output_format=form)
    assert json.loads(reply["content"][0]["text"]) == {"a": 1}


async def test_a_random_model_conforms_through_preemption_beside_free_text(tiny_model):
    body = {"messages": HI, "n": 6, "seed": 0, "temperature": 2, "logprobs": True, "top_logprobs": 3}
    async with serving(tiny_model, kv_cache_tokens=192) as api:
        schema, regex, choice, free = await asyncio.gather(
            api.post(CHAT, **body, response_format=schema_format(WITH_REFERENCES)),
            api.post(CHAT, **body, guided_regex=r"[0-9]{40}-(cat|你好)"),
            api.post(CHAT, **body, structured_outputs={"choice": ["a.b", "(yes)", "no|🙂"]}),
            api.post(CHAT, **body, max_tokens=8),
        )
        assert api.scheduler.preemptions > 0
        assert free["choices"] == (await api.post(CHAT, **body, max_tokens=8))["choices"]
        digits = await api.post(COMPLETIONS, prompt=["a", "b"], structured_outputs={"regex": "[0-9]{3}"}, min_tokens=9)
    for content in contents(schema):
        jsonschema.validate(json.loads(content), WITH_REFERENCES)
    assert all(re.fullmatch(r"[0-9]{40}-(cat|你好)", content) for content in contents(regex))
    assert set(contents(choice)) <= {"a.b", "(yes)", "no|🙂"}
    assert all(re.fullmatch("[0-9]{3}", choice["text"]) for choice in digits["choices"])


@pytest.mark.parametrize(
    ("field", "value", "problem"),
    [
        ("response_format", schema_format({"type": "strng"}), "strng"),
        ("response_format", schema_format({"$ref": "#"}), "cannot be enforced"),
        ("response_format", schema_format({"$ref": "#/$defs/none"}), "cannot be enforced"),
        ("guided_json", {"type": "array", "uniqueItems": True}, "uniqueItems"),
        ("response_format", schema_format({"enum": ["x" * 300_000]}), "limit of 262144"),
        ("response_format", {"type": "json_schema"}, "needs a schema"),
        ("structured_outputs", {"regex": "(unclosed"}, "cannot be enforced"),
        ("structured_outputs", {"choice": []}, "at least one"),
        ("structured_outputs", {"regex": "a", "choice": ["b"]}, "only one kind"),
        ("structured_outputs", {"structural_tag": "{}"}, "unknown field"),
        ("guided_json", "{", "JSON schema"),
    ],
    ids=lambda value: str(value)[:40],
)
async def test_a_bad_format_is_explained_and_harms_nothing(api, field, value, problem):
    error = await api.error(CHAT, messages=HI, stream=True, **{field: value})
    assert (error["param"], problem in error["message"]) == (field, True), error
    assert (await api.post(CHAT, messages=HI, max_tokens=1))["usage"]["completion_tokens"] == 1
