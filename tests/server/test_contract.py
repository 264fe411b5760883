"""The contract passes on a sound backend, and fails in the right place on each planted error."""

import asyncio
import json
from dataclasses import replace

import pytest

from slotserve.backends import LoadConfig, Speculation
from slotserve.backends.cpu import CpuBackend
from slotserve.server.contract import verify_backend
from tests.backends.torch.helpers import backend as torch_on_cpu
from tests.support.adapters import save_adapter
from tests.support.checkpoints import FAMILIES, save_tiny
from tests.support.contract import assert_contract
from tests.support.engines import cpu
from tests.support.processes import run_command


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_tiny(folder, "llama")
    return folder


@pytest.mark.parametrize("isa", ["auto", "numpy"])
async def test_cpu_passes_with_two_cache_groups(tmp_path, isa):
    save_tiny(tmp_path, "gemma3_text", **FAMILIES["gemma3_text"])
    await assert_contract(cpu(isa=isa), tmp_path)


def test_the_command_prints_a_table_and_writes_json(real_model, tmp_path):
    result = run_command("verify", "--backend", "cpu", "--max-model-len=512", "--report", tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert (result.returncode, report["passed"]) == (0, True), result.stdout
    assert {check["outcome"] for check in report["checks"] if check["name"] != "long context"} == {"pass"}
    assert all(check["name"] in result.stdout for check in report["checks"])


def test_the_command_exits_non_zero_on_failure(model, tmp_path):
    save_tiny(tmp_path / "other", "llama", seed=1)
    report = tmp_path / "report.json"
    result = run_command(
        "verify", model, "--backend", "cpu", "--reference-model", tmp_path / "other", "--report", report
    )
    assert (result.returncode, json.loads(report.read_text())["passed"]) == (1, False)
    assert "FAIL" in result.stdout


class Planted(CpuBackend):
    def __init__(self, plant):
        super().__init__()
        self.plant = plant

    async def step(self, batch, slots):
        self.seen = getattr(self, "seen", None) or slots.map(lambda column: column.copy())
        for copy, column in zip(self.seen.columns(), slots.columns(), strict=True):
            copy[:] = column
        return await super().step(self.plant(batch, self.seen) or batch, self.seen)


async def test_every_run_draws_the_same_noise_even_for_a_request_without_a_seed(model):
    async def seeds_of_a_run():
        seeds = set()
        watching = Planted(lambda batch, slots: seeds.update(slots.seed[batch.slots].tolist()))
        assert not (await verify_backend(watching, LoadConfig(model=model), only=["seeds"])).failures
        return seeds

    first = await seeds_of_a_run()
    assert first > {7, 8}
    assert await seeds_of_a_run() == first


def ignores(field, value):
    return lambda batch, slots: getattr(slots, field).fill(value)


def row_zero_for_all(batch, slots):
    slots.top_k[:], slots.temperature[:] = slots.top_k[batch.slots[0]], slots.temperature[batch.slots[0]]


def restarts_each_chunk(batch, slots):
    if len(batch.slots) == 1 and len(batch.tokens) > 1:
        return replace(batch, positions=batch.positions - batch.positions[0])
    return None


@pytest.mark.parametrize(
    ("check", "plant"),
    [
        ("agreement", lambda batch, slots: replace(batch, block_tables=batch.block_tables * 0)),
        ("chunked prompt", restarts_each_chunk),
        ("cache reuse", restarts_each_chunk),
        ("mixed batch", row_zero_for_all),
        ("temperature", ignores("temperature", 1)),
        ("top_k", ignores("top_k", 0)),
        ("top_p", ignores("top_p", 1)),
        ("min_p", ignores("min_p", 0)),
        ("repetition_penalty", ignores("repetition_penalty", 1)),
        ("frequency_penalty", ignores("frequency_penalty", 0)),
        ("presence_penalty", ignores("presence_penalty", 0)),
        ("logit_bias", ignores("bias_count", 0)),
        ("stop ids, min_tokens", ignores("min_tokens", 0)),
        ("top_logprobs", ignores("logprob_count", 0)),
        ("shaped logprobs", ignores("temp_scaled_logprobs", False)),
        ("shaped logprobs", ignores("top_p_normalized_logprobs", False)),
        ("prompt logprobs", lambda batch, slots: replace(batch, score_at=batch.score_at[:-1])),
        ("seeds", ignores("seed", 42)),
        ("seeds", ignores("choice", 0)),
    ],
)
async def test_a_planted_error_fails_its_check(model, check, plant):
    config = LoadConfig(model=model, max_num_seqs=8)
    assert (await verify_backend(Planted(lambda batch, slots: None), config, only=[check])).checks[0].outcome == "pass"
    assert (await verify_backend(Planted(plant), config, only=[check])).checks[0].outcome == "fail"


async def test_a_backend_that_hangs_fails_without_hanging_the_contract(model):
    class Hangs(CpuBackend):
        async def step(self, batch, slots):
            await asyncio.Event().wait()

    report = await verify_backend(Hangs(), LoadConfig(model=model), seconds_per_check=0.5)
    assert report.failures == [check for check in report.checks if check.name != "long context"]
    assert report.checks[0].detail == "no answer in 0.5 s"


async def test_it_covers_each_feature_that_is_switched_on(tmp_path, model):
    save_adapter(tmp_path, model, 0)
    features = {"adapters": {"a": tmp_path}, "speculation": Speculation("draft", model), "attention_window": 30}
    config = LoadConfig(model=model, sink_tokens=2, gpu_weights_percent=0.5, **features)
    names = ["beam search", "adapters", "speculation", "attention window", "weight streaming"]
    report = await verify_backend(torch_on_cpu(), config, only=names)
    assert [check.outcome for check in report.checks] == ["pass"] * 5, report
    assert not report.checks[2].detail.startswith("0 ")

    config = replace(config, gpu_weights_percent=1.0, speculation=None)
    for check, lost in (("beam search", "block_copies"), ("adapters", "adapters")):
        planted = Planted(lambda batch, slots, lost=lost: replace(batch, **{lost: getattr(batch, lost)[:0]}))
        assert (await verify_backend(planted, config, only=[check])).failures


async def test_an_embedding_model_is_held_to_the_reference_too(model):
    config = LoadConfig(model=model, task="embed")
    assert [(check.name, check.outcome) for check in (await verify_backend(cpu(), config)).checks] == [
        ("embeddings", "pass")
    ]
    assert (
        await verify_backend(Planted(lambda batch, slots: replace(batch, tokens=batch.tokens // 2)), config)
    ).failures
