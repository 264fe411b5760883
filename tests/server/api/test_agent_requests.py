"""Requests in the shapes that coding agents send. tests/clients/slow_agents.py runs the agents themselves."""

import json
import logging
import secrets
from itertools import pairwise

import anthropic
import openai
import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent

from slotserve.server import ServeSettings
from slotserve.server.api import bodies
from slotserve.server.flags import read_settings
from tests.support.http import CHAT, COMPLETIONS, HI, serving
from tests.support.scripted import Answering, call_text
from tests.support.strict import validated
from tests.support.templates import THINKING, text_files_with

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
READ = {"type": "function", "name": "read", "parameters": SCHEMA, "strict": False}
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
}
FILES = {"type": "namespace", "name": "files", "description": "On disk.", "tools": [READ, PATCH]}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, real_model):
    return text_files_with(tmp_path_factory.mktemp("agents"), real_model, THINKING)


@pytest.fixture
async def agent(folder):
    """A server, with `says` to set the model's next words and `prompt` for the last that it read."""
    async with serving(folder, backend := Answering(folder, lambda _: "Done."), served_model_name="m") as api:
        api.backend = backend
        api.says = lambda text: setattr(backend, "answer", lambda _: text)
        api.prompt = lambda: backend.prompts[-1]
        yield api


async def outputs(api, **body):
    """A response's items, which must be the same whole and streamed, and valid in OpenAI's own types."""
    whole = await api.post(RESPONSES, **body)
    events = await api.named_events(RESPONSES, **body)
    validated(Response, whole, {"status"})
    for event in events:
        validated(ResponseStreamEvent, event, {"name", "status"})
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]
    without_ids = [[{**item, "id": 0, "call_id": 0} for item in items] for items in (done, whole["output"])]
    assert without_ids[0] == without_ids[1]
    return whole["output"]


# Each: a tool, the model's call, the client's item, the result that it sends, and what the model reads of that.
KINDS = {
    "custom": (
        PATCH,
        call_text("patch", input='+"é"\n'),
        {"type": "custom_tool_call", "name": "patch", "input": '+"é"\n'},
        {"type": "custom_tool_call_output", "output": "applied"},
        "applied",
    ),
    "function in a namespace": (
        FILES,
        call_text("files__read", path="a"),
        {"type": "function_call", "namespace": "files", "name": "read", "arguments": '{"path": "a"}'},
        {"type": "function_call_output", "output": [{"type": "input_text", "text": "A"}, {"type": "input_image"}]},
        "A\n[Left out: input_image.",
    ),
    "custom in a namespace": (
        FILES,
        call_text("files__patch", input="+"),
        {"type": "custom_tool_call", "namespace": "files", "name": "patch", "input": "+"},
        {"type": "custom_tool_call_output", "output": "applied"},
        "applied",
    ),
    "local_shell": (
        {"type": "local_shell"},
        call_text("local_shell", command=["ls"]),
        {"type": "local_shell_call", "action": {"type": "exec", "command": ["ls"], "env": {}}},
        {"type": "local_shell_call_output", "output": "a.txt"},
        "a.txt",
    ),
    "shell": (
        {"type": "shell"},
        call_text("shell", commands=["ls"]),
        {"type": "shell_call", "action": {"commands": ["ls"]}},
        {"type": "shell_call_output", "output": [{"stdout": "a", "stderr": "b", "outcome": {"exit_code": 2}}]},
        "a\nb\n[exit code 2]",
    ),
    "apply_patch": (
        {"type": "apply_patch"},
        call_text("apply_patch", type="delete_file", path="a"),
        {"type": "apply_patch_call", "operation": {"type": "delete_file", "path": "a"}},
        {"type": "apply_patch_call_output", "status": "failed", "output": "no such file"},
        "Error: no such file",
    ),
    "tool_search": (
        SEARCH,
        call_text("tool_search", query="disk"),
        {"type": "tool_search_call", "execution": "client", "arguments": {"query": "disk"}},
        {"type": "tool_search_output", "tools": [FILES]},
        '"name": "files__read", "description": "On disk."',
    ),
}


async def test_tools_that_the_client_runs_are_translated_both_ways(agent):
    for tool, call, expected, result, read in KINDS.values():
        agent.says(f"Wait.{call}")
        _, item = said = await outputs(agent, input="Hi", tools=[tool])
        assert item.items() >= {**expected, "status": "completed"}.items()
        await agent.post(RESPONSES, input=[*HI, *said, {**result, "call_id": item["call_id"]}], tools=[tool])
        replayed = agent.prompt().partition("Wait.<tool_call>")[2].partition("</tool_call>")[0]
        assert json.loads(replayed) == json.loads(call.removeprefix("<tool_call>").removesuffix("</tool_call>"))
        assert read in agent.prompt()


async def test_tools_come_from_the_input_too_and_can_be_chosen(agent):
    await agent.post(RESPONSES, input=[{"type": "additional_tools", "role": "developer", "tools": [FILES]}, *HI])
    assert "must match this lark grammar:\\nstart: /.+/" in agent.prompt()
    allowed = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "read"}]}
    await outputs(agent, input="Hi", tools=[READ, PATCH], tool_choice=allowed)
    assert ('"read"' in agent.prompt(), '"patch"' in agent.prompt()) == (True, False)
    agent.says('<tool_call>\n{"name": "patch", "arguments": {"input": "+"}}\n</tool_call>')
    (item,) = await outputs(agent, input="Hi", tools=[READ, PATCH], tool_choice={"type": "custom", "name": "patch"})
    assert item["input"] == "+"


async def test_chat_takes_custom_tools_both_ways(agent):
    tools = [{"type": "custom", "custom": {"name": "patch"}}, {"type": "function", "function": READ}]
    agent.says(call_text("patch", input='+"é"\n') + call_text("read", path="a") + call_text("patch", input=""))
    reply = await agent.post(CHAT, messages=HI, tools=tools)
    calls = validated(ChatCompletion, reply).choices[0].message.tool_calls
    assert (calls[0].custom.input, calls[1].function.name, calls[2].custom.input) == ('+"é"\n', "read", "")
    chunks = await agent.stream(CHAT, messages=HI, tools=tools)
    begun = [call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", ()) if "id" in call]
    assert [(call["index"], call.get("custom")) for call in begun] == [
        (0, {"name": "patch", "input": '+"é"\n'}),
        (1, None),
        (2, {"name": "patch", "input": ""}),
    ]
    await agent.post(CHAT, messages=[*HI, reply["choices"][0]["message"], *HI], tools=tools)
    assert '{"name": "patch", "arguments": {"input": "+\\"é\\"\\n"}}' in agent.prompt()

    agent.says('<tool_call>{"name": "patch", "arguments": {"input": "+')
    message = (await agent.post(CHAT, messages=HI, tools=tools))["choices"][0]["message"]
    assert message["tool_calls"][0]["custom"]["input"] == '{"input": "+'
    await agent.post(CHAT, messages=[*HI, message, *HI], tools=tools)

    allowed = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "read"}}]}
    await agent.post(CHAT, messages=HI, tools=tools, tool_choice={"type": "allowed_tools", "allowed_tools": allowed})
    assert ('"read"' in agent.prompt(), '"patch"' in agent.prompt()) == (True, False)
    for param, body in [
        ("tools", {"tools": [{"type": "custom", "function": READ}]}),
        ("tool_choice", {"tools": tools, "tool_choice": {"type": "allowed_tools"}}),
        ("messages", {"messages": [*HI, {"role": "assistant", "tool_calls": [{"id": "a"}]}]}),
    ]:
        assert (await agent.error(CHAT, **{"messages": HI, **body}))["param"] == param


async def test_a_broken_call_is_incomplete_and_can_be_sent_back(agent):
    broken = '<tool_call>{"name": "%s", "arguments": {"input": "+'
    tools = [READ, PATCH, {"type": "local_shell"}]
    for text in (broken % "read", broken % "patch", broken % "local_shell", call_text("local_shell", command=1)):
        agent.says(text)
        (item,) = await outputs(agent, input="Hi", tools=tools)
        assert item["status"] == "incomplete"
        result = {"type": f"{item['type']}_output", "call_id": item["call_id"], "output": "try again"}
        await agent.post(RESPONSES, input=[*HI, item, result], tools=tools)
        assert "try again" in agent.prompt()


async def test_a_reply_that_is_cut_off_anywhere_can_be_sent_back(agent):
    agent.says(text := f"<think>So.</think>Well.{call_text('read', path='a')}")
    for length in range(1, len(agent.backend.tokenizer.encode(text).ids) + 2):
        body = {"tools": [{"function": READ}], "max_tokens": length}
        message = (await agent.post(CHAT, **body, messages=HI))["choices"][0]["message"]
        await agent.post(CHAT, **body, messages=[*HI, message, *HI])
        body = {"tools": [READ], "max_output_tokens": length}
        await agent.post(
            RESPONSES, **body, input=[*HI, *(await agent.post(RESPONSES, **body, input=HI))["output"], *HI]
        )
        body = {"tools": [{"name": "read", "input_schema": SCHEMA}], "max_tokens": length}
        content = (await agent.post(MESSAGES, **body, messages=HI))["content"]
        await agent.post(MESSAGES, **body, messages=[*HI, {"role": "assistant", "content": content}, *HI])


async def test_hosted_tools_are_left_out_and_logged_once(agent, caplog, monkeypatch):
    monkeypatch.setattr(bodies, "_warnings", set())
    hosted = [{"type": "web_search"}, {"type": "shell", "environment": {"type": "container_auto"}}]
    hosted.append({"type": "computer_use_preview", "environment": "linux", "display_width": 800})
    searched = {"type": "web_search_call", "id": "ws", "status": "completed", "action": {"type": "search"}}
    blocks = [
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": {"type": "web_search_tool_result_error"}},
        {"type": "text", "text": "Nothing."},
    ]
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            reply = await agent.post(RESPONSES, input=[*HI, searched, *HI], tools=[*hosted, READ])
            assert [tool["name"] for tool in reply["tools"]] == ["read"]
            tools = [{"type": "web_search_20250305", "name": "web_search"}, {"type": "bash_20250124", "name": "bash"}]
            turns = [*HI, {"role": "assistant", "content": blocks}, *HI]
            await agent.post(MESSAGES, messages=turns, tools=tools, max_tokens=9)
    assert [caplog.text.count(f"tool of type '{kind}'") for kind in ("web_search", "web_search_20250305")] == [1, 1]
    assert not any("web_search" in prompt or '"shell"' in prompt for prompt in agent.backend.prompts)
    assert all(text in agent.prompt() for text in ('"name": "bash"', '"restart"', "Nothing."))


async def test_what_cannot_be_translated_is_refused_by_name(agent):
    for param, body in [
        ("tool_choice", {"tools": [READ, {"type": "web_search"}], "tool_choice": {"type": "web_search"}}),
        ("tools", {"tools": [{**READ, "type": "fnction"}]}),
        ("tools", {"tools": [{"type": "custom"}]}),
        ("tools", {"tools": [{**FILES, "name": f"n{number}"} for number in range(129)]}),
        ("input", {"input": [{"type": "item_reference", "id": "a"}]}),
        ("input", {"input": [{"type": "additional_tools", "tools": [READ]}]}),
    ]:
        assert (await agent.error(RESPONSES, **{"input": "Hi", **body}))["param"] == param
    for body in ({"messages": [{"role": "user", "content": [IMAGE]}]}, {"messages": HI, "tools": [{"name": "f"}]}):
        await agent.post(MESSAGES, status=400, max_tokens=1, **body)


async def test_hints_are_accepted_and_change_nothing(agent):
    await agent.post(CHAT, messages=HI)
    await agent.post(CHAT, messages=HI, store=True, verbosity="low", prediction={"type": "content", "content": "Do"})
    include = ["web_search_call.action.sources"]
    await agent.post(RESPONSES, input="Hi", text={"verbosity": "low"}, include=include, max_tool_calls=1)
    assert len(set(agent.backend.prompts)) == 1


async def test_text_is_kept_and_the_rest_of_a_result_becomes_a_note(agent):
    document = {"type": "document", "title": "T1", "source": {"type": "text", "media_type": "text/plain", "data": "D1"}}
    nested = {"type": "document", "source": {"type": "content", "content": [{"type": "text", "text": "D2"}]}}
    found = {"type": "search_result", "source": "S1", "title": "T2", "content": [{"type": "text", "text": "D3"}]}
    pdf = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}
    content = [{"type": "text", "text": "R1"}, IMAGE, {"type": "tool_reference", "tool_name": "grep"}, found]
    result = {"type": "tool_result", "tool_use_id": "a", "content": content}
    summary = {"type": "compaction", "content": "C1"}
    turns = [{"role": "user", "content": [document, nested, summary]}, {"role": "user", "content": [result, pdf]}]
    await agent.post(MESSAGES, messages=turns, max_tokens=1)
    for text in ("T1\nD1\nD2\nC1", "R1\n[Left out: image.", "tool grep can now", "T2\nS1\nD3", "[Left out: document."):
        assert text in agent.prompt()
    assert "AAAA" not in agent.prompt()
    await agent.post(CHAT, messages=[*HI, {"role": "tool", "content": [{"type": "image_url"}]}])
    assert "[Left out: image_url." in agent.prompt()


async def test_max_tokens_is_a_ceiling_for_messages_and_elsewhere_if_the_operator_asks(folder):
    for clamps in (False, True):
        backend = Answering(folder, lambda _: "a " * 99, max_model_len=64)
        async with serving(folder, backend, clamp_max_tokens=clamps) as api:
            message = await api.post(MESSAGES, messages=HI, max_tokens=32000)
            assert (message["stop_reason"], sum(message["usage"].values())) == ("max_tokens", 64)
            for path, body in [
                (CHAT, {"messages": HI, "max_tokens": 32000}),
                (COMPLETIONS, {"prompt": "Hi", "max_tokens": 32000}),
                (RESPONSES, {"input": "Hi", "max_output_tokens": 32000}),
            ]:
                if clamps:
                    assert (await api.post(path, **body))["usage"]["total_tokens"] == 64
                else:
                    assert (await api.error(path, **body))["code"] == "context_length_exceeded"


async def test_a_prompt_past_the_context_gets_the_error_that_agents_compact_on(agent):
    long = [{"role": "user", "content": "a " * 9000}]
    for stream in (False, True):
        for path, body in [
            (CHAT, {"messages": long}),
            (RESPONSES, {"input": long}),
            (COMPLETIONS, {"prompt": [1] * 8192}),
        ]:
            assert (await agent.error(path, **body, stream=stream))["code"] == "context_length_exceeded"
        error = (await agent.post(MESSAGES, status=400, messages=long, max_tokens=9, stream=stream))["error"]
        needed = error["message"].removeprefix("prompt is too long: ").removesuffix(" tokens > 8191 maximum")
        assert (error["type"], int(needed) > 8191) == ("invalid_request_error", True)


@pytest.mark.parametrize(
    "line",
    [
        "M --served-model-name a b",
        "M --served-model-name b --served-model-name=a",
        "--served-model-name a b M",
        "--served-model-name b M --served-model-name a",
        "--served-model-name a M --served-model-alias b",
    ],
)
def test_several_names_are_read_wherever_the_model_stands(line):
    settings = read_settings(ServeSettings, line.split(), {})
    assert (settings.model, settings.served_model_name, settings.names) == ("M", "a", ["a", "b"])


async def test_the_model_answers_to_each_of_its_names(folder):
    names = ["local", "claude-haiku-4-5"]
    async with serving(folder, Answering(folder, lambda _: "a"), served_model_name=names) as api:
        cards = (await (await api.session.get("/v1/models")).json())["data"]
        assert [(card["id"], card["parent"]) for card in cards] == [(name, None) for name in names]
        for name in names:
            assert (await api.post(MESSAGES, model=name, messages=HI, max_tokens=1))["model"] == name
        await api.error(CHAT, status=404, model="other", messages=HI)


async def test_the_role_the_text_and_the_ending_have_chunks_of_their_own(agent):
    chunks = await agent.stream(CHAT, messages=HI, max_tokens=1, logprobs=True)
    choices = [chunk["choices"][0] for chunk in chunks]
    assert [(choice["delta"], choice["finish_reason"], len(choice["logprobs"]["content"])) for choice in choices] == [
        ({"role": "assistant", "content": ""}, None, 0),
        ({"content": "Done"}, None, 1),
        ({}, "length", 0),
    ]


def thinks_reads_and_answers(prompt):
    last = prompt.rpartition("<|im_start|>user")[2]
    if "secret-" in last:
        return f"<think>Read.</think>It holds {last.partition('secret-')[2][:4]}."
    return f"<think>Look.</think>Reading.{call_text('read', path='a')}"


async def test_anthropics_client_finishes_a_turn_with_a_tool(agent):
    agent.backend.answer = thinks_reads_and_answers

    @anthropic.beta_async_tool
    async def read(path: str) -> str:
        """Read a file."""
        return f"secret-{path}123"

    async with anthropic.AsyncAnthropic(base_url=agent.server.url, api_key="none", max_retries=0) as client:
        body = {"model": "m", "max_tokens": 32000, "messages": HI}
        final = await client.beta.messages.tool_runner(**body, tools=[read], stream=True).until_done()
        async with client.messages.stream(**body) as stream:
            kinds = [event.type async for event in stream]
    thought, text = final.content
    assert (thought.thinking, bool(thought.signature), text.text) == ("Read.", True, "It holds a123.")
    assert kinds.count("signature") == 1
    assert kinds[kinds.index("signature") + 1] == "content_block_stop"


SYSTEM = "You are an agent. " * 200  # 1,000 tokens; Codex sends several times as many
RESULT = "secret-1234, and a line of a file. " * 4


async def chat_turns(api):
    turns = [{"role": "system", "content": SYSTEM}, *HI]
    async with openai.AsyncOpenAI(base_url=f"{api.server.url}/v1", api_key="none", max_retries=0) as client:
        for _ in range(10):
            tools = [{"type": "function", "function": READ}]
            reply = await client.chat.completions.create(model="m", messages=turns, tools=tools)
            message = reply.choices[0].message
            results = [{"role": "tool", "tool_call_id": one.id, "content": RESULT} for one in message.tool_calls or ()]
            turns += [message, *(results or [*HI, {"role": "developer", "content": "Go on."}])]
    return reply.usage.prompt_tokens_details.cached_tokens / reply.usage.prompt_tokens


async def response_turns(api):
    items = [{"role": "developer", "content": "Be brief."}, *HI]
    for _ in range(10):
        reply = await api.post(RESPONSES, instructions=SYSTEM, input=items, tools=[READ, FILES, {"type": "web_search"}])
        calls = [item for item in reply["output"] if "call_id" in item]
        results = [{"type": "function_call_output", "call_id": call["call_id"], "output": RESULT} for call in calls]
        items += [*reply["output"], *(results or [*HI, {"role": "developer", "content": "Go on."}])]
    return reply["usage"]["input_tokens_details"]["cached_tokens"] / reply["usage"]["input_tokens"]


async def message_turns(api):
    turns = [*HI]
    for _ in range(10):
        billing = f"x-anthropic-billing-header: cc_version=2.1; cch={secrets.token_hex(3)};"
        system = [{"type": "text", "text": text} for text in (billing, SYSTEM)]
        tools = [{"name": "read", "input_schema": SCHEMA}]
        reply = await api.post(MESSAGES, system=system, messages=turns, tools=tools, max_tokens=32000)
        calls = [block for block in reply["content"] if block["type"] == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": call["id"], "content": RESULT} for call in calls]
        turns.append({"role": "assistant", "content": reply["content"]})
        turns += [{"role": "user", "content": results}] if results else [*HI, {"role": "system", "content": "Go on."}]
    cached = reply["usage"]["cache_read_input_tokens"]
    return cached / (cached + reply["usage"]["input_tokens"])


@pytest.mark.parametrize("takes_late_system", [True, False])
async def test_the_tenth_turn_comes_from_the_cache_on_each_api(tmp_path, real_model, takes_late_system):
    refusal = "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('late') }}{% endfor %}"
    folder = text_files_with(tmp_path, real_model, THINKING if takes_late_system else refusal + THINKING)
    for turns in (chat_turns, response_turns, message_turns):
        async with serving(
            folder, backend := Answering(folder, thinks_reads_and_answers), served_model_name="m"
        ) as api:
            share = await turns(api)
        print(turns.__name__, share)
        assert share > 0.9
        assert all(later.startswith(earlier) for earlier, later in pairwise(backend.prompts))
        assert backend.prompts[-1].count("secret-1234") == 5 * 4
        assert "billing" not in backend.prompts[-1]
