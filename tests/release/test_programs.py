"""Code that was written against the release still runs: a plugin, a logits processor and a call to the contract."""

import asyncio
import re
from importlib.metadata import entry_points
from pathlib import Path

from slotserve.backends import LoadConfig
from slotserve.server import Server, ServeSettings
from slotserve.server.contract import verify_backend
from tests.support.http import COMPLETIONS, connect
from tests.support.plain import save_plain_adapter
from tests.support.processes import run_command, server_process

from .flags import python_path
from .plugin.slotserve_adder import FATAL_SEED, LETTER_A, REFUSED_SEED

INSTALLED = {"PYTHONPATH": python_path(Path(__file__).parent / "plugin")}
PROMPT = list(range(300, 318))


def added_up(prompt, shift):
    tokens = list(prompt)
    for _ in range(6):
        tokens.append(LETTER_A + (sum(tokens) + shift) % 26)
    return "".join(chr(ord("a") + token - LETTER_A) for token in tokens[len(prompt) :])


async def test_a_plugin_is_found_configured_and_driven(plain_model, tmp_path):
    save_plain_adapter(tmp_path / "seven77", plain_model)
    variables = {"MODEL": plain_model, "BACKEND": "adder", "ADDER_SHIFT": 3, "LORA_DIR": tmp_path, "MAX_NUM_SEQS": 2}
    with server_process(env=INSTALLED | {f"SLOTSERVE_{name}": value for name, value in variables.items()}) as server:
        async with connect(server.url) as api:
            body = {"prompt": PROMPT, "max_tokens": 6}
            forked, other = await asyncio.gather(
                api.post(COMPLETIONS, **body, n=3, logprobs=0), api.post(COMPLETIONS, prompt=[400], max_tokens=6)
            )
            assert [choice["text"] for choice in forked["choices"]] == [added_up(PROMPT, 3 + n) for n in range(3)]
            assert forked["choices"][0]["logprobs"]["token_logprobs"] == [-0.5] * 6
            assert other["choices"][0]["text"] == added_up([400], 3)

            await api.session.post("/v1/load_lora_adapter", json={"lora_name": "tuned", "lora_path": "seven77"})
            chunks = await api.stream(COMPLETIONS, **body, model="tuned")
            assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == added_up(PROMPT, 3 + 7)

            assert "min_p" in (await api.error(COMPLETIONS, **body, min_p=0.5))["message"]
            assert "refuses this seed" in (await api.error(COMPLETIONS, **body, seed=REFUSED_SEED))["message"]
            await api.error(COMPLETIONS, **body, seed=FATAL_SEED, status=503)
        assert server.process.wait(60) == 1
        assert server.log.count("the adder released a slot") >= 6
        assert "the adder closed" in server.log


def test_a_plugin_is_listed_and_can_refuse_a_flag(plain_model):
    assert re.search(r"^adder +usable +adds up the context", run_command("backends", env=INSTALLED).stdout, re.M)
    done = run_command("serve", plain_model, "--port=0", "--backend=adder", "--quantization=int8", env=INSTALLED)
    assert done.returncode == 1
    assert "the adder backend does not support --quantization" in done.stderr


async def test_a_logits_processor_sees_its_rows_and_steers_them(plain_model):
    def count_on(logits, draws):
        history, _ = draws.history(with_prompt=True)
        for row, slot in enumerate(draws.slots):
            logits[row, history[row, -1] + draws.host.seed[slot] + draws.output_lengths[row]] = 1e4

    settings = ServeSettings(model=str(plain_model), port=0, backend="cpu")
    async with Server(settings, logits_processors=[count_on]) as server, connect(server.url) as api:
        replies = await asyncio.gather(*(api.post(COMPLETIONS, prompt="a", max_tokens=4, seed=seed) for seed in (1, 2)))
        await server.drain()
    assert [reply["choices"][0]["text"] for reply in replies] == ["bdgk", "cfjo"]


async def test_the_contract_runs_from_a_program(plain_model):
    backend = entry_points(group="slotserve.backends")["cpu"].load()
    seen = []
    report = await verify_backend(backend(), LoadConfig(model=plain_model, threads=1), on_result=seen.append)
    assert report.failures == []
    assert seen == report.checks
    assert "pass" in {check.outcome for check in seen}
