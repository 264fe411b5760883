import json
import shutil
import socket

import pytest

from slotserve.server.flags import read_settings
from slotserve.server.settings import ServeSettings
from tests.support.processes import run_command, server_process


def settings(*arguments, **environment):
    return read_settings(ServeSettings, arguments, environment)


def test_flags_win_over_variables_and_variables_over_defaults():
    chosen = settings(
        "--port=1",
        SLOTSERVE_PORT="2",
        SLOTSERVE_MODEL="m",
        SLOTSERVE_THREADS="3",
        SLOTSERVE_DTYPE="",
        SLOTSERVE_BACKEND_OPTION="a=1 b=2",
        SLOTSERVE_ALLOW_CONTROL_MARKERS="True",
    )
    assert chosen == ServeSettings(
        model="m", port=1, threads=3, backend_option=("a=1", "b=2"), allow_control_markers=True
    )


def test_the_port_variable_that_kubernetes_injects_is_passed_over():
    assert settings("m", SLOTSERVE_PORT="tcp://10.0.0.1:80").port == 8000


@pytest.mark.parametrize(
    ("arguments", "env", "problem"),
    [
        ([], {}, "give a MODEL, or set SLOTSERVE_MODEL"),
        (["m"], {"SLOTSERVE_THREADS": "many"}, "SLOTSERVE_THREADS: 'many' is not a whole number"),
        (["m", "--max-num-seqs", "0"], {}, "--max-num-seqs: must be between 1 and"),
        (["./no/such/folder", "--port", "0"], {}, "./no/such/folder is not a folder"),
        (["nobody/nothing", "--port", "0"], {"HF_HUB_OFFLINE": 1}, "nobody/nothing is not a folder, and could not be"),
    ],
)
def test_a_bad_start_is_explained(arguments, env, problem):
    result = run_command("serve", *arguments, env=env)
    assert result.returncode != 0
    assert problem in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr


def test_a_damaged_checkpoint_stops_start_up(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "model.safetensors").write_bytes(b"nothing")
    result = run_command("serve", folder, "--port", "0")
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith(f"slotserve: {folder}/model.safetensors: ")


def test_a_port_in_use_is_explained(tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run_command("serve", tiny_model, "--port", taken.getsockname()[1])
    assert "cannot listen on 127.0.0.1" in result.stderr.splitlines()[-1]


def test_bench_counts_what_the_server_did(tiny_model):
    with server_process(tiny_model, "--backend", "cpu") as server:
        result = run_command("bench", server.url, "--workload", "shared", "--json")
        refused = run_command("bench", server.url, "--workload", "prefill")  # the prompt exceeds this model's context
    report = json.loads(result.stdout)
    assert (report["requests"], report["output_tokens"]) == (16, 16 * 32)
    assert report["cached_tokens"] >= 15 * 768
    assert report["output_tok_s"] == pytest.approx(16 * 32 / report["wall_s"], rel=0.05)
    assert (refused.returncode, "HTTP 400" in refused.stderr) == (1, True)


def test_a_programs_settings_are_read_as_flags_are(tmp_path):
    given = ServeSettings(model=tmp_path, api_key="secret", allowed_origins=["*"], dtype="FLOAT16", lora_dir="a")
    assert given == settings(
        str(tmp_path), "--api-key=secret", "--allowed-origins=*", "--dtype=float16", "--lora-dir=a"
    )
    assert given.api_key == ("secret",)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("quantization", "fp8"),
        ("api_key", ""),
        ("api_key", ["a b"]),
        ("api_key", b"secret"),
        ("api_key", [None]),
        ("port", 70000),
        ("threads", 1.5),
        ("max_queue", True),
        ("client_timeout", float("nan")),
        ("host", ["a"]),
    ],
)
def test_a_programs_bad_setting_is_named(name, value):
    with pytest.raises(ValueError, match=f"^{name}: "):
        ServeSettings(model="m", **{name: value})
