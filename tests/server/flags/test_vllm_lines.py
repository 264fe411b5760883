import contextlib
import re
from dataclasses import fields

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slotserve.server import ServeSettings
from slotserve.server.flags import FlagError, describe, read_settings
from slotserve.server.flags.vllm import RULES
from slotserve.server.flags.vllm_table import REFUSED, SPELLINGS, UNNEEDED
from slotserve.server.settings import VerifySettings
from tests.support.processes import ROOT, run_command

from .support import problems, read

OURS = {f"--{setting.name.replace('_', '-')}" for setting in fields(ServeSettings)}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("-tp 4 -pp=2 -ep", {"tensor_parallel_size": 4, "pipeline_parallel_size": 2, "enable_expert_parallel": True}),
        ("--max_model_len 4k --max-num_batched-tokens=2K", {"max_model_len": 4000, "max_num_batched_tokens": 2048}),
        ("--max-model-len 32.3k --max-body-bytes 1M", {"max_model_len": 32300, "max_body_bytes": 2**20}),
        ("--max-model-len 9 --max-model-len -1", {}),
        ("--max-model-len auto", {}),
        ("--dtype half --kv-cache-dtype fp8_e4m3", {"dtype": "float16", "kv_cache_dtype": "fp8"}),
        ("--device-memory-utilization .85 --seed 7", {"gpu_memory_utilization": 0.85, "seed": 7}),
        ("--no_enable_prefix_caching --enforce-eager", {"enable_prefix_caching": False, "enforce_eager": True}),
        ("--enable-prefix-caching -dp 1 --no-enable-sleep-mode --cpu-offload-gb 0", {}),
        ("--cpu-offload-gb 0.0 --enable-prompt-tokens-details --distributed-executor-backend mp", {}),
        ("""--allowed-origins '["https://a.example", "*"]'""", {"allowed_origins": ["https://a.example", "*"]}),
        ("--api-key a b --api-key=-c", {"api_key": ["a", "b", "-c"]}),
        ("--served-model-name a b --served-model-name c", {"served_model_name": ["c", "a", "b"]}),
        ("""--lora-modules a=./x '{"name": "b", "path": "./y"}'""", {"lora_modules": ["a=./x", "b=./y"]}),
        ("--convert embed", {"task": "embed"}),
        ("--runner pooling", {"task": "pooling"}),
        (
            """--hf_overrides '{"architectures": ["Qwen3ForSequenceClassification"], "classifier_from_token": """
            """["no", "yes"], "is_original_qwen3_reranker": true}' --runner pooling""",
            {"task": "classify"},
        ),
        ("--task embedding", {"task": "embed"}),
        ("-q int8", {"quantization": "int8"}),
        ("--uvicorn-log-level warning --disable-uvicorn-access-log", {"log_level": "warning", "access_log": False}),
        ("--shutdown-timeout 5", {"drain_timeout": 5}),
        ("--structured-outputs-config.reasoning_parser qwen3", {"reasoning_parser": "qwen3"}),
        (
            """-sc '{"method": "ngram", "num_speculative_tokens": 4}'""",
            {"speculative": "ngram", "max_draft_tokens": 4},
        ),
        (
            "--speculative_config.num_speculative_tokens 3 -sc.model=./small_one",
            {"speculative": "draft:./small_one", "max_draft_tokens": 3},
        ),
        ("--spec-method medusa --spec-model heads", {"speculative": "medusa:heads"}),
        (
            """--default-chat-template-kwargs '{"a": 1}' --default-chat-template-kwargs.enable_thinking False """
            "--default-chat-template-kwargs.b.c_d=x.y --default-chat-template-kwargs.e+ f,g",
            {"default_chat_template_kwargs": {"a": 1, "enable_thinking": False, "b": {"c_d": "x.y"}, "e": ["f", "g"]}},
        ),
    ],
)
def test_a_flag_becomes_our_setting_with_nothing_to_note(line, expected):
    assert read(f"m {line}") == (ServeSettings(model="m", **expected), [])


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--model m --api-key a b", {"api_key": ["a", "b"]}),
        ("--api-key a m", {"api_key": ["a"]}),
        ("--api-key=a m --port 1", {"api_key": ["a"], "port": 1}),
        ("--served-model-name a b --port 1 m", {"served_model_name": ["a", "b"], "port": 1}),
        ("--served-model-name a b m", {"served_model_name": ["a", "b"]}),
        ("--trust-remote-code m", {}),
        ("--lora-modules a=b -- m", {"lora_modules": ["a=b"]}),
    ],
)
def test_the_model_may_stand_anywhere(line, expected):
    assert read(line)[0] == ServeSettings(model="m", **expected)


@pytest.mark.parametrize(
    "line",
    [
        "--trust-remote-code",
        "--enable-auto-tool-choice",
        "-O3",
        "--no-enable-chunked-prefill",
        "-cc.pass_config.fuse=True -cc.mode 3",
        "--cudagraph-capture-sizes 1 2 4",
        "--quantization awq_marlin",
        "--tokenizer-mode mistral",
        """--speculative-config '{"method": "qwen3_next_mtp", "num_speculative_tokens": 2}'""",
    ],
)
def test_a_flag_that_changes_no_answer_is_passed_over_aloud(line):
    settings, (note,) = read(f"m {line}")
    assert settings == ServeSettings(model="m")
    assert re.match(r"--[\w-]+ (\w+ )?has no effect: \w", note)


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("-dp 8", "--tensor-parallel-size"),
        ("--distributed-executor-backend ray", "torchrun"),
        ("--cpu-offload-gb 4", "--gpu-weights-percent"),
        ("--kv-cache-memory-bytes 4G", "--kv-cache-tokens"),
        ("--no-enable-prompt-tokens-details", "leave it out"),
        ("--hf-overrides.rope_theta 1", "edit config.json"),
        ("--load-format dummy", "serve a folder"),
        ("--hf-token a", "HF_TOKEN"),
        ("-q fp8", "use int8 or int4"),
        ("--tool-call-parser unheard_of", "leave it out"),
        ("--middleware a.b", "reverse proxy"),
        ("--allowed-origins [*]", "double quotes"),
        ("--dtype.a 1", "must be one of"),
        ("-sc {method:ngram}", "not valid JSON"),
        ("-sc.method ngram -sc.disable_logprobs true", "leave out disable_logprobs"),
        ("-sc.method guess", "--speculative ngram"),
        ("--max-model-len 1.5K", "not a whole number"),
        ("--max-model-length 5", "did you mean --max-model-len?"),
        ("--tensor-parallel 2", "did you mean --tensor-parallel-size?"),
        ("--no-enable-prefix-cache", "did you mean --no-enable-prefix-caching?"),
        ("--no-port", "no such flag"),
        ("--zzzz", "--help lists them"),
        ("--port", "needs a value"),
        ("--enforce-eager true", "true is another"),
    ],
)
def test_any_other_flag_is_refused_with_the_way_forward(line, advice):
    (problem,) = problems(f"m {line}")
    assert advice in problem


def test_every_problem_of_a_line_is_told_at_once():
    done = run_command("serve", "m", "-dp", "2", "--trust-remote-code", "--prot", "1")
    assert done.returncode == 2
    first, second = done.stderr.splitlines()
    assert first.startswith("slotserve serve: error: -dp: takes only 1; run a server for each replica")
    assert second == "slotserve serve: error: --prot: there is no such flag; did you mean --port?"


def test_verify_takes_the_same_spellings_and_no_flag_of_a_server():
    assert read_settings(VerifySettings, ["-tp", "2"], {}) == VerifySettings(tensor_parallel_size=2)
    for flag in ("--port=1", "--structured-outputs-config.reasoning_parser=qwen3"):
        with pytest.raises(FlagError):
            read_settings(VerifySettings, [flag], {})


def test_the_table_lists_no_flag_twice_and_advises_only_what_exists():
    entries = " ".join([*UNNEEDED.values(), *REFUSED.values()]).split()
    listed = [f"--{entry.partition('=')[0].removeprefix('no-')}" for entry in entries]
    assert len(listed) == len(set(listed))
    assert not set(listed) & (OURS | SPELLINGS.keys())
    assert {flag.partition(".")[0].replace("--no-", "--") for flag in SPELLINGS.values()} <= {
        *OURS,
        *RULES,
        "--input-file",
        "--output-file",
    }
    advice = " ".join([*UNNEEDED, *REFUSED])
    assert set(re.findall(r"--[\w-]+", advice)) <= OURS
    assert all((ROOT / page).exists() for page in re.findall(r"docs/[\w-]+\.md", advice))


_VALUES = [
    "m",
    "1",
    "-1",
    "",
    "--",
    "-",
    "a=b",
    "{}",
    "[]",
    "[[]]",
    "[1]",
    '{"method": []}',
    '{"model": 1}',
    "nan",
    "1k",
]
_FLAGS = st.sampled_from(sorted((OURS | SPELLINGS.keys()) | {"--speculative-config", "--structured-outputs-config"}))
_WORDS = st.sampled_from(_VALUES) | st.builds(str.__add__, _FLAGS, st.sampled_from(["", "", "=", ".a", ".a.b", ".+"]))


@given(st.lists(_WORDS, max_size=6))
def test_any_line_is_read_or_refused_and_nothing_else(words):
    with contextlib.suppress(FlagError):
        assert read_settings(ServeSettings, words, {"SLOTSERVE_MODEL": "m"}).model


def test_help_has_every_flag_in_a_section():
    sections = dict(re.findall(r"\n\n(\w[\w ]*):\n(.*?)(?=\n\n)", describe(ServeSettings, "serve", ""), re.DOTALL))
    assert "--max-model-len" in sections["capacity"]
    assert "--ssl-certfile" in sections["TLS"]
    assert all(any(flag in text for text in sections.values()) for flag in OURS - {"--model"})
