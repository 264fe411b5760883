"""Requests that between them use every route and field, with the shapes of their replies and the metrics they leave."""

import asyncio
import json

from prometheus_client.parser import text_string_to_metric_families

from tests.support.http import CHAT, COMPLETIONS, HI, connect
from tests.support.plain import TEMPLATE, save_plain, save_plain_adapter
from tests.support.processes import run_command, server_process

from .facts import of_schema, of_value

RESPONSES, MESSAGES, EMBEDDINGS = "/v1/responses", "/v1/messages", "/v1/embeddings"
KEY = "released-key"

# It allows one value, so that a random model soon ends it.
_SCHEMA = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
_FUNCTION = {"name": "f", "description": "A tool", "parameters": _SCHEMA, "strict": True}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_TEXT = [{"type": "text", "text": "Hi"}]
_CALL = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
_TURNS = [
    {"role": "developer", "content": "Be brief"},
    {"role": "user", "content": _TEXT, "name": "me"},
    {"role": "assistant", "content": None, "tool_calls": [_CALL], "reasoning": "So", "reasoning_content": "So"},
    {"role": "tool", "content": "Done", "tool_call_id": "c1"},
]
_ITEMS = [
    {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
    {"type": "function_call", "call_id": "c1", "name": "f", "arguments": '{"a": 1}'},
    {"type": "function_call_output", "call_id": "c1", "output": "Done"},
]
_BLOCKS = [
    {"role": "user", "content": _TEXT},
    {"role": "assistant", "content": [{"type": "tool_use", "id": "c1", "name": "f", "input": {"a": 1}}]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "No", "is_error": True}]},
]
_QUEUE = {"model": "base", "priority": 1, "cache_salt": "salt"}
_DRAW = {"temperature": 0.5, "top_k": 5, "top_p": 0.9, "seed": 1}
_SAMPLING = {
    **_QUEUE,
    **_DRAW,
    "user": "me",
    "n": 2,
    "max_tokens": 4,
    "min_tokens": 4,
    "min_p": 0.1,
    "repetition_penalty": 1.1,
    "frequency_penalty": 0.1,
    "presence_penalty": 0.1,
    "logit_bias": {"300": 1},
    "stop": ["never"],
    "stop_token_ids": [0],
    "ignore_eos": True,
    "include_stop_str_in_output": True,
    "skip_special_tokens": False,
    "temp_scaled_logprobs": True,
    "top_p_normalized_logprobs": True,
    "stream_options": {"include_usage": True, "continuous_usage_stats": True},
}
_FORMATS = {
    "response_format": {"type": "json_schema", "json_schema": {"name": "one", "schema": _SCHEMA}},
    "structured_outputs": {"regex": "a{3}"},
    "guided_json": _SCHEMA,
    "guided_regex": "a{3}",
    "guided_choice": ["yes", "no"],
}
_BEAMS = {"use_beam_search": True, "length_penalty": 0.5, "n": 2, "max_tokens": 3}
_TEMPLATE_FIELDS = {"add_generation_prompt": True, "continue_final_message": False, "chat_template_kwargs": {"a": 1}}
_CHAT = {"messages": HI, "seed": 1, "max_tokens": 200}
_RESPONSE = {"input": "Hi", "temperature": 0, "max_output_tokens": 200}
_MESSAGE = {"messages": HI, "temperature": 0, "max_tokens": 200}

# Each is sent whole, and as a stream.
GENERATING = {
    "completion": (COMPLETIONS, {**_SAMPLING, "prompt": "Hi", "echo": True, "logprobs": 2, "add_special_tokens": True}),
    "completion by beams": (COMPLETIONS, {**_BEAMS, "prompt": [[20, 21], [22]]}),
    "chat": (CHAT, {**_SAMPLING, **_TEMPLATE_FIELDS, "messages": _TURNS, "logprobs": True, "top_logprobs": 2}),
    "chat by beams": (CHAT, {**_BEAMS, "messages": HI}),
    "chat that reasons": (CHAT, {**_CHAT, "reasoning_effort": "high", "max_completion_tokens": 4}),
    "chat that calls": (CHAT, {**_CHAT, "tools": _TOOLS, "tool_choice": "required", "parallel_tool_calls": False}),
    "response": (
        RESPONSES,
        {
            **_QUEUE,
            **_DRAW,
            "user": "me",
            "input": _ITEMS,
            "instructions": "Be brief",
            "max_output_tokens": 200,
            "top_logprobs": 2,
            "include": ["message.output_text.logprobs"],
            "text": {"format": {"type": "json_schema", "name": "one", "schema": _SCHEMA}},
            "metadata": {"a": "b"},
        },
    ),
    "response that reasons": (RESPONSES, {**_RESPONSE, "reasoning": {"effort": "high"}, "max_output_tokens": 4}),
    "response that calls": (
        RESPONSES,
        {
            **_RESPONSE,
            "tools": [{"type": "function", **_FUNCTION}],
            "tool_choice": {"type": "function", "name": "f"},
            "parallel_tool_calls": False,
        },
    ),
    "message": (
        MESSAGES,
        {
            **_QUEUE,
            **_DRAW,
            "messages": _BLOCKS,
            "system": _TEXT,
            "max_tokens": 200,
            "stop_sequences": ["never"],
            "output_config": {"format": {"type": "json_schema", "schema": _SCHEMA}},
            "metadata": {"user_id": "me"},
        },
    ),
    "message that reasons": (MESSAGES, {**_MESSAGE, "thinking": {"type": "enabled"}, "max_tokens": 4}),
    "message that calls": (
        MESSAGES,
        {
            **_MESSAGE,
            "tools": [{"name": "f", "input_schema": _SCHEMA}],
            "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
        },
    ),
}
# In this order, and a GET where there is no body.
OTHERS = {
    **{f"chat with {field}": (CHAT, {**_CHAT, field: value}) for field, value in _FORMATS.items()},
    **{
        f"completion with {field}": (COMPLETIONS, {"prompt": "Hi", "seed": 1, "max_tokens": 200, field: value})
        for field, value in _FORMATS.items()
    },
    "render a chat": (f"{CHAT}/render", {"messages": HI}),
    "render completions": (f"{COMPLETIONS}/render", {"prompt": ["a", "b"]}),
    "count tokens": (f"{MESSAGES}/count_tokens", {"messages": HI}),
    "tokenize": ("/tokenize", {"model": "base", "prompt": "Hi", "add_special_tokens": True, "return_token_strs": True}),
    "tokenize a chat": ("/tokenize", {**_TEMPLATE_FIELDS, "messages": _TURNS, "tools": _TOOLS}),
    "detokenize": ("/detokenize", {"model": "base", "tokens": [300, 301]}),
    "load": ("/v1/load_lora_adapter", {"lora_name": "late", "lora_path": "adapter", "load_inplace": True}),
    "model": ("/v1/models/late", None),
    "models": ("/v1/models", None),
    "unload": ("/v1/unload_lora_adapter", {"lora_name": "late"}),
    "unknown model": (CHAT, {"messages": HI, "model": "late"}),
    "bad field": (CHAT, {"messages": HI, "top_p": 2}),
    "bad message": (MESSAGES, {"messages": HI, "top_p": 2}),
    "health": ("/health", None),
    "liveness": ("/livez", None),
    "playground": ("/", None),
}
EMBEDDING = {
    "embeddings": (
        EMBEDDINGS,
        {
            **_QUEUE,
            "user": "me",
            "input": ["a", "b"],
            "dimensions": 8,
            "truncate_prompt_tokens": -1,
            "add_special_tokens": True,
        },
    ),
    "embeddings as base64": (EMBEDDINGS, {"input": [300, 301], "encoding_format": "base64"}),
}


def observe(folder):
    """The facts of `slotserve serve`, `bench` and `verify`, each in a process of its own."""
    model = save_plain(folder / "model", max_position_embeddings=8192)
    adapter = save_plain_adapter(folder / "adapter", model)
    (folder / "chat.jinja").write_text(TEMPLATE + "<think>{% if not enable_thinking %}</think>{% endif %}")
    cpu = [model, "--backend=cpu", "--threads=1", "--kv-cache-tokens=32768"]
    served = [*cpu, "--served-model-name=base", f"--api-key={KEY}", f"--chat-template={folder / 'chat.jinja'}"]
    with server_process(*served, f"--lora-dir={folder}", f"--lora-modules=early={adapter}") as server:
        facts = asyncio.run(_of_server(server.url))
        facts["replies"]["slotserve bench"] = _of_bench(server.url)
    with server_process(*served, "--task=embed") as server:
        facts["replies"] |= asyncio.run(_replies(server.url, EMBEDDING))
    done = run_command("verify", *cpu, "--max-model-len=512", "--report", folder / "report.json")
    assert done.returncode == 0, done.stdout + done.stderr
    facts["replies"]["slotserve verify"] = of_value(json.loads((folder / "report.json").read_text()))
    return facts


async def _of_server(url):
    streamed = {f"{name}, streamed": (path, {**body, "stream": True}) for name, (path, body) in GENERATING.items()}
    replies = await _replies(url, GENERATING | streamed | OTHERS)
    replies |= await _replies(url, {"with X-Api-Key": OTHERS["models"]}, {"X-Api-Key": KEY})
    replies |= await _replies(url, {"with a wrong key": OTHERS["models"]}, {"X-Api-Key": "wrong"})
    async with connect(url) as api:
        description = await (await api.session.get("/openapi.json")).json()
        metrics = await (await api.session.get("/metrics")).text()
    return {"replies": replies, "requests": _of_description(description), "metrics": _of_metrics(metrics)}


async def _replies(url, exchanges, headers=None):
    facts = {}
    async with connect(url) as api:
        api.session.headers.update(headers or {"Authorization": f"Bearer {KEY}"})
        for name, (path, body) in exchanges.items():
            async with api.session.request("GET" if body is None else "POST", path, json=body) as response:
                shape = _of_body(response.content_type, await response.text())
                facts[name] = {f"status {response.status}", response.content_type, *shape}
    return facts


def _of_body(content_type, text):
    if content_type == "application/json":
        return of_value(json.loads(text))
    facts = set()
    if content_type == "text/event-stream":
        for event in filter(None, text.split("\n\n")):
            fields = dict(line.partition(": ")[::2] for line in event.split("\n"))
            data = fields.get("data", "null")
            facts |= {data} if data == "[DONE]" else of_value(json.loads(data), fields.get("event", ""))
    return facts


def _of_description(description):
    facts = {}
    for path, operations in description["paths"].items():
        for method, operation in operations.items():
            schema = operation["requestBody"]["content"]["application/json"]["schema"] if method == "post" else {}
            facts |= of_schema(schema, f"{method.upper()} {path} ", description)
    return facts


def _of_metrics(text):
    facts = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            if ":" in sample.name and not sample.name.endswith("_created"):
                facts.setdefault(sample.name, set()).update([family.type, *sample.labels])
    return facts


def _of_bench(url):
    flags = [
        "--model=base",
        f"--api-key={KEY}",
        "--seed=1",
        "--timeout=100",
        '--extra-body={"max_tokens": 2}',
        "--json",
    ]
    done = run_command("bench", url, *flags, "--workload", "single", "batch", "prefill", "shared")
    assert done.returncode == 0, done.stderr
    return {f"{line['workload']}.{key}" for line in map(json.loads, done.stdout.splitlines()) for key in line}
