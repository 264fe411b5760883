"""The docs' examples, run as they stand, on the real models."""

import re
import sys

import pytest

from tests.support.processes import ROOT, run_command, server_process

pytestmark = pytest.mark.slow


def block(page, language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[1]


def output_of(script):
    done = run_command("-c", script, command=(sys.executable,))
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_retrieval_reranking_and_an_answer_against_one_server(tmp_path):
    (config := tmp_path / "app.yaml").write_text(block("several-models.md", "yaml"))
    before, after = block("several-models.md", "python").split("http://localhost:8000")
    with server_process("--config", config, "--backend", "cpu") as server:
        *answer, best, found = output_of(f"{before}{server.url}{after}print(best)\nprint(found)").splitlines()
    assert "Bread" not in found
    assert best == "The library is closed on Tuesday."
    assert "Tuesday" in "".join(answer)


def test_a_script_with_llm():
    assert "Paris" in output_of(block("batches.md", "python").replace("=2048", "=2048, backend='cpu'"))
