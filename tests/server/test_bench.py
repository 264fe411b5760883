"""`slotserve bench` with a load of one's own."""

import argparse
import asyncio
import json
from itertools import pairwise
from statistics import mean, stdev

import pytest

from slotserve.server.bench import command
from slotserve.server.bench.prompt_file import read_prompts
from slotserve.server.bench.workloads import Workload, arrival_times
from tests.support.http import serving
from tests.support.scripted import Scripted

LINES = [
    "café\u2028one",
    {"prompt": "two", "output_tokens": 5, "id": 7},
    {"messages": [{"role": "user", "content": "three"}], "max_tokens": 2},
]
TEXT = "\n".join(json.dumps(line, ensure_ascii=False) for line in LINES)


def parsed(*arguments):
    parser = argparse.ArgumentParser()
    command.add_flags(parser)
    return parser.parse_args(list(map(str, arguments)))


async def test_flags_and_a_file_shape_the_load(plain_model, tmp_path, capsys):
    (file := tmp_path / "prompts.jsonl").write_text(TEXT, encoding="utf-8")
    async with serving(plain_model, backend := Scripted(plain_model, "ab")) as api:

        async def bench(*flags):
            await asyncio.to_thread(command.run, parsed(api.server.url, "--json", "--seed", 1, *flags))
            return json.loads(capsys.readouterr().out)

        result = await bench("--prompts", file, "--output-tokens", 3)
        assert (result["workload"], result["requests"], result["output_tokens"]) == ("custom", 3, 3 + 5 + 2)
        assert all(word in prompt for word, prompt in zip(("café", "two", "three"), backend.prompts[1:], strict=True))
        result = await bench("--rate", 100, "--requests", 10, "--prompt-tokens", 40, "--output-tokens", 4)
        assert (result["clients"], result["requests"], result["output_tokens"]) == (10, 10, 40)
        assert result["wall_s"] >= 0.9 * arrival_times(Workload("custom", 1, 10, 1, 1, rate=100), 1)[-1]
        assert 0 < result["ttft_p50_ms"] <= result["ttft_p90_ms"] <= result["ttft_p99_ms"]
        result = await bench("--workload", "single", "--clients", 2, "--output-tokens", 2)
        assert (result["workload"], result["clients"], result["output_tokens"]) == ("single", 2, 6)


def test_arrivals_are_a_poisson_process():
    times = arrival_times(Workload("w", 1, 5000, 1, 1, rate=20), 0)
    gaps = [later - earlier for earlier, later in pairwise(times)]
    assert (mean(gaps), stdev(gaps)) == pytest.approx((0.05, 0.05), rel=0.1)


def test_a_file_is_read_as_windows_saves_it_and_a_bad_line_is_named(tmp_path):
    (file := tmp_path / "prompts.jsonl").write_text(TEXT, encoding="utf-8")
    expected = read_prompts(file)
    for encoding in ("utf-8-sig", "utf-16"):
        file.write_bytes((TEXT + "\n\n").replace("\n", "\r\n").encode(encoding))
        assert read_prompts(file) == expected
    for line in ("{", "7", '{"text": "a"}', '{"messages": []}', '{"prompt": "a", "max_tokens": "7"}'):
        file.write_text(f'"a"\n{line}')
        with pytest.raises(argparse.ArgumentTypeError, match="line 2"):
            read_prompts(file)


@pytest.mark.parametrize("flag", ["--clients=0", "--requests=1.5", "--rate=0", "--rate=nan", "--prompts=none"])
def test_a_bad_flag_is_named(flag, capsys):
    with pytest.raises(SystemExit):
        parsed("http://127.0.0.1", flag)
    assert f"argument {flag.partition('=')[0]}" in capsys.readouterr().err
