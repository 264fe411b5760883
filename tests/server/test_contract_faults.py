"""Faults that no single logprob shows, and faults on the paths of failure. Each fails the check meant for it."""

import time
from dataclasses import replace

import numpy as np
import pytest

from slotserve.backends import Capability, LoadConfig
from slotserve.backends.cpu import CpuBackend
from slotserve.backends.cpu.recurrence import KernelScan
from slotserve.sampling import TokenLogprobs
from slotserve.server.contract import verify_backend
from slotserve.server.contract.checks import CHECKS
from slotserve.server.contract.divergence import estimate
from slotserve.server.contract.rig import Trial
from slotserve.server.engine import Output
from slotserve.server.engine.watchdog import WatchedBackend
from tests.support.checkpoints import FAMILIES, save_tiny
from tests.support.engines import cpu
from tests.support.plain import save_plain

from .faulty_models import Faulty, quantizer, wrong_rope, wrong_scale

KL, LONG = "KL divergence", "long context"
FAILURES = ["abort beside others", "failed row", "failed step"]


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    return save_plain(tmp_path_factory.mktemp("long"), seed=1, max_position_embeddings=4096)


async def results(backend, model, names, **config):
    config = LoadConfig(model=model, threads=1, max_num_seqs=8, **config)
    return (await verify_backend(backend, config, only=names)).checks


async def failed(backend, model, names, **config):
    return [check.name for check in await results(backend, model, names, **config) if check.outcome == "fail"]


def test_the_estimate_is_close_to_the_true_divergence():
    rng = np.random.default_rng(0)
    logits = 3 * rng.standard_normal((2000, 300), np.float32)
    noisy = logits + 0.1 * rng.standard_normal(logits.shape)
    ours, theirs = (each - np.log(np.exp(each).sum(1, keepdims=True)) for each in (noisy, logits))
    true = (np.exp(ours) * (ours - theirs)).sum(1).mean()
    drawn = (ours + rng.gumbel(size=ours.shape)).argmax(1).tolist()
    for count in (0, 20):
        entries = [
            TokenLogprobs(row[token], tuple((best, row[best]) for best in np.argsort(-row)[:count]))
            for row, token in zip(ours, drawn, strict=True)
        ]
        trial = Trial(None, Output(0, tokens=drawn, logprobs=entries), logits, None)
        assert np.mean(estimate(trial)) == pytest.approx(true, rel=0.15)


@pytest.mark.parametrize(
    ("plant", "precision", "check"),
    [
        (wrong_scale(1.02), "float16", KL),
        (wrong_scale(1.12), "bfloat16", KL),
        (wrong_rope(1.002), "bfloat16", LONG),
        (quantizer(4), "int8", KL),
        (wrong_rope(1.001, first=2048), "bfloat16", LONG),
    ],
    ids=["scale in float16", "scale in bfloat16", "rope", "4 bits as int8", "rope past 2048"],
)
async def test_a_fault_within_the_tolerance_of_every_logprob(long_model, plant, precision, check):
    config = {"quantization": "int8"} if precision == "int8" else {}
    names = [name for name in CHECKS if name != "speed"]
    assert await failed(Faulty(plant, precision), long_model, [*names, check], **config) == [check]


@pytest.mark.parametrize(
    ("options", "config"),
    [({"kv_dtype": "float16"}, {}), ({"arithmetic": "bfloat16"}, {}), ({}, {"quantization": "int8"})],
    ids=["float16", "bfloat16", "int8"],
)
async def test_honest_low_precision_passes(long_model, options, config):
    checks = await results(cpu(**options), long_model, [KL, LONG], **config)
    assert [check.outcome for check in checks] == ["pass", "pass"], checks
    assert checks[1].detail.startswith("2118 tokens")


async def test_only_another_runtime_may_call_a_checkpoint_of_4_bits_int8(long_model):
    another_runtime = WatchedBackend(Faulty(quantizer(4), "int8"), 60)
    assert await failed(another_runtime, long_model, [KL]) == []
    assert await failed(Faulty(quantizer(4), "int8"), long_model, [KL]) == [KL]


async def test_experts_excuse_a_changed_route_and_not_a_fault(tmp_path):
    from tests.backends.torch.helpers import backend

    save_tiny(tmp_path, "mixtral", **FAMILIES["mixtral"])
    assert await failed(backend(), tmp_path, [KL] * 3, dtype="bfloat16") == []
    assert await failed(Faulty(wrong_scale(1.2), "bfloat16"), tmp_path, [KL]) == [KL]


@pytest.mark.parametrize(
    ("config", "outcome", "detail"),
    [
        ({"attention_window": 2200, "sink_tokens": 4}, "pass", "2274 tokens"),
        ({"attention_window": 300, "max_model_len": 1024}, "pass", "370 tokens"),
        ({"max_model_len": 2048}, "skip", "the limits allow no prompt of 2118 tokens"),
    ],
)
async def test_the_long_context_passes_what_the_limits_allow(long_model, config, outcome, detail):
    (check,) = await results(cpu(), long_model, [LONG], **config)
    assert (check.outcome, check.detail.partition(";")[0]) == (outcome, detail)


async def test_a_long_context_that_would_take_too_long_is_skipped(long_model, monkeypatch):
    clock = time.perf_counter

    class Slow(CpuBackend):
        late = 0

        async def step(self, batch, slots):
            Slow.late += 0.1 * len(batch.tokens)
            return await super().step(batch, slots)

    monkeypatch.setattr(time, "perf_counter", lambda: clock() + Slow.late)
    (check,) = await results(Slow(), long_model, [LONG])
    assert check.outcome == "skip"
    assert check.detail.startswith("2118 tokens would take about")


@pytest.mark.parametrize(
    ("lacking", "outcomes"), [(Capability.TOP_LOGPROBS, ["fail", "fail"]), (Capability.LOGPROBS, ["skip", "fail"])]
)
async def test_a_backend_with_fewer_logprobs_is_judged_by_what_it_has(long_model, lacking, outcomes):
    class Lacking(Faulty):
        async def load(self, config):
            limits = await super().load(config)
            return replace(limits, capabilities=limits.capabilities - {lacking})

    window = {"attention_window": 200, "max_model_len": 512}
    checks = await results(Lacking(wrong_rope(1.05), "float16"), long_model, [KL, LONG], **window)
    assert [check.outcome for check in checks] == outcomes
    assert await failed(Lacking(lambda ops: None, "float16"), long_model, [KL, LONG], **window) == []


class CutShort(CpuBackend):
    """When a sequence is released in mid-reply, it garbles those beside it, or else the next one in that slot."""

    def __init__(self, harms_others):
        super().__init__()
        self.harms_others = harms_others
        self.running, self.garbled = set(), set()

    async def step(self, batch, slots):
        self.slots = slots
        self.running |= set(batch.slots.tolist())
        results = await super().step(batch, slots)
        return [replace(each, tokens=[1]) if each.slot in self.garbled else each for each in results]

    def release(self, slot):
        self.running.discard(slot)
        self.garbled.discard(slot)
        if self.slots.length[slot] - self.slots.prompt_length[slot] < self.slots.max_tokens[slot]:
            self.garbled |= self.running if self.harms_others else {slot}


async def test_harm_to_other_requests(plain_model):
    assert await failed(CutShort(harms_others=True), plain_model, ["abort", *FAILURES]) == FAILURES[:2]


@pytest.mark.parametrize("check", FAILURES)
async def test_what_a_failure_leaves_behind(plain_model, check):
    assert await failed(CutShort(harms_others=False), plain_model, ["agreement", check]) == [check]


async def test_a_backend_that_lets_one_rows_error_fail_the_step(plain_model):
    class Raises(CpuBackend):
        async def step(self, batch, slots):
            results = await super().step(batch, slots)
            if any(result.error for result in results):
                raise RuntimeError("a row has failed")
            return results

    assert await failed(Raises(), plain_model, ["abort", *FAILURES]) == ["failed row"]


async def test_planted_failures_leave_the_log_clean(plain_model, caplog):
    checks = await results(cpu(), plain_model, FAILURES)
    assert [check.outcome for check in checks] == ["pass"] * 3
    assert caplog.messages == []


class Scrambling(CpuBackend):
    """Moves KV in a form of its own, in which the features run backwards."""

    def __init__(self, reads, writes):
        super().__init__()
        self.reads, self.writes = reads, writes

    async def read_blocks(self, group, blocks):
        return (await super().read_blocks(group, blocks))[:, :: self.reads]

    def write_blocks(self, group, blocks, rows):
        return super().write_blocks(group, blocks, rows[:, :: self.writes])


@pytest.mark.parametrize(
    ("reads", "writes", "problem"), [(-1, -1, "that was read is off"), (1, -1, "changed on its way")]
)
async def test_kv_in_another_form(plain_model, reads, writes, problem):
    (check,) = await results(Scrambling(reads, writes), plain_model, ["KV transfer"])
    assert check.outcome == "fail"
    assert problem in check.detail


async def test_a_recurrent_state_that_is_not_written(tmp_path, monkeypatch):
    save_tiny(tmp_path, "qwen3_next", **FAMILIES["qwen3_next"])
    assert [check.outcome for check in await results(cpu(), tmp_path, ["KV transfer"])] == ["pass"]
    monkeypatch.setattr(KernelScan, "write", lambda *args: None)
    assert await failed(cpu(), tmp_path, ["KV transfer"]) == ["KV transfer"]
