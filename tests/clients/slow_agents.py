"""Real agents, each through a turn that calls a tool and uses its result. `make test-agents` installs and runs them.

A scripted backend supplies the model's words. The agents inherit no variables but PATH, and all that they would send
to their makers is switched off, so they talk only to this test's server.
"""

import asyncio
import json
import os
import re
import subprocess
import tempfile
from itertools import pairwise
from pathlib import Path

import pytest

from slotserve.backends import CacheGroup
from slotserve.server.api import sse
from tests.support.http import serving
from tests.support.scripted import Answering, call_text
from tests.support.templates import THINKING, text_files_with

INSTALLED = Path(__file__).parents[2] / "build" / "agents"
SILENT = {
    "DO_NOT_TRACK": "1",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}
CODEX_CONFIG = """
model_provider = "slotserve"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel = {{ exporter = "none", trace_exporter = "none", metrics_exporter = "none" }}

[model_providers.slotserve]
name = "slotserve"
base_url = "{url}/v1"
wire_api = "responses"
request_max_retries = 0
stream_max_retries = 0

[features]
api_key_model_discovery = false
apps = false
daemon_auto_start = false
daemon_updates = false
in_app_updates = false
model_catalog_lookup = false
pets = false
plugins = false
remote_plugin = false
skill_mcp_dependency_install = false
system_proxy_fallback = false
unbounded_connection_retries = false
"""
PATCH = "*** Begin Patch\n*** Add File: new.txt\n+secret-PATCHED\n*** End Patch\n"
READ_NOTES = call_text("exec_command", cmd="cat notes.txt", login=False)

# Codex chooses its tools by the model's name. Each: the model's calls, one a request, and its last words.
CODEX_TURNS = {
    "m": ([call_text("goals__get_goal"), READ_NOTES], "It holds NOTES."),
    "gpt-5.5": (
        [
            call_text("tool_search", query="spawn a sub-agent"),
            call_text("apply_patch", input=PATCH),
            call_text("exec_command", cmd="cat new.txt", login=False),
        ],
        "It holds PATCHED.",
    ),
    "gpt-6-sol": (
        [call_text("exec", input='text(await tools.exec_command({cmd: "cat notes.txt", login: false}))')],
        "It holds NOTES.",
    ),
}


@pytest.fixture(autouse=True)
def pings(monkeypatch):
    """So that the agents meet keep-alive events too."""
    monkeypatch.setattr(sse, "MAX_SILENCE", 0.01)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, real_model):
    """A template that, like Qwen3.5's, takes one system turn, and only at the start."""
    refusal = "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('late') }}{% endfor %}"
    return text_files_with(tmp_path_factory.mktemp("model"), real_model, refusal + THINKING)


@pytest.fixture
def home():
    """Codex does not set up its helper programs under the system's temporary folder."""
    with tempfile.TemporaryDirectory(dir=INSTALLED) as name:
        yield Path(name)


def model_that_makes(folder, calls):
    """It makes the calls in turn, and then repeats the secret in the last result."""

    def answer(prompt):
        results = prompt.split("<|im_start|>tool\n")[1:]
        if len(results) < len(calls):
            return f"<think>Look.</think>One moment.{calls[len(results)]}"
        secret = re.search(r"secret-([A-Z]+)", results[-1])
        return f"<think>Seen.</think>It holds {secret[1] if secret else results[-1]}."

    return Answering(folder, answer, max_model_len=32768, cache_groups=(CacheGroup(8192),), delay=0.002)


async def run(home, *line):
    env = {**SILENT, "PATH": os.environ["PATH"], "HOME": str(home), "CODEX_HOME": str(home)}
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 300}
    done = await asyncio.to_thread(subprocess.run, line, env=env, cwd=home, **options)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


@pytest.mark.parametrize("api", ["chat", "responses"])
@pytest.mark.parametrize("framework", ["openai-agents", "pydantic-ai"])
async def test_a_framework_finishes_a_turn(folder, home, framework, api):
    call = '<tool_call>\n{"name": "read", "arguments": {"path": "notes.txt"}}\n</tool_call>'  # as `strict` has it
    program = INSTALLED / "python" / "bin" / "python", Path(__file__).with_name("agent_program.py")
    async with serving(folder, model_that_makes(folder, [call]), served_model_name="m") as served:
        printed = await run(home, *program, framework, api, f"{served.server.url}/v1")
    assert json.loads(printed) == ["It holds NOTES."] * 2


@pytest.mark.parametrize("name", CODEX_TURNS)
async def test_codex_finishes_a_turn(folder, home, name):
    calls, expected = CODEX_TURNS[name]
    (work := home / "work").mkdir()
    (work / "notes.txt").write_text("secret-NOTES\n")
    async with serving(folder, backend := model_that_makes(folder, calls), served_model_name=list(CODEX_TURNS)) as api:
        (home / "config.toml").write_text(CODEX_CONFIG.format(url=api.server.url))
        flags = "--strict-config", "--skip-git-repo-check", "--json", "--sandbox=workspace-write"
        codex = INSTALLED / "node_modules" / ".bin" / "codex"
        printed = await run(home, codex, "exec", *flags, "--cd", work, "--model", name, "What does the file hold?")
    *_, said, ended = map(json.loads, printed.splitlines())
    assert (said["item"]["text"], ended["type"]) == (expected, "turn.completed")
    assert "unsupported" not in backend.prompts[-1].partition("<|im_start|>tool\n")[2]
    # Each prompt extends the last, and so comes from the cache, once a search has added its tools.
    prompts = backend.prompts[1:] if "tool_search" in calls[0] else backend.prompts
    assert ("multi_agent_v1__spawn_agent" in prompts[0]) == (name != "gpt-6-sol")
    assert all(later.startswith(earlier) for earlier, later in pairwise(prompts))
