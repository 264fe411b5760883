"""The sampler on an NPU: NumPy's tokens, from the vector cores, with one wait for the host."""

import numpy as np
import pytest
import torch

from slotserve.backends.ascend import AscendBackend
from slotserve.backends.ascend.arrays import NpuArrays
from slotserve.backends.ascend.sampling import checked_arrays
from slotserve.backends.torch.arrays import TorchArrays
from slotserve.sampling import NumpyArrays, Sampler, SamplingParams, SlotBuffer
from slotserve.sampling.noise import token_hashes
from tests.support.waits import EVERY_RULE, waits_per_step

from .cores import Cores

CPU = torch.device("cpu")
VOCABULARY = 65_537


def costly_step(arrays):
    """Every rule and a mask, on logits whose rows have gaps between them."""
    rng, rows = np.random.default_rng(0), np.arange(12)
    logits = rng.standard_normal((len(rows), VOCABULARY + 15), np.float32)
    logits[:, :50] += 5
    logits = arrays.upload(logits)[:, :VOCABULARY]
    slots = SlotBuffer.allocate(len(rows), 256)
    sampler = Sampler(arrays, slots)
    for row in rows:
        slots.assign(row, SamplingParams(**EVERY_RULE), rng.integers(50, size=200).tolist(), prompt_length=197)
    positions = np.arange(200)
    sampler.sync(rows, positions * 0, positions, slots.token_ids[0, positions])
    arrays.mask(logits, rows[3:5], rng.integers(-(2**31), 2**31, (2, VOCABULARY // 32 + 1), np.int32))
    return sampler.sample(logits, rows, slots.length).tokens


@pytest.mark.parametrize(
    ("chip", "slow"),
    [
        ("A2", {"__rshift__", "index"}),
        (
            "310P",
            {"__rshift__", "index", "bitwise_and", "bitwise_xor", "_to_copy"}
            | {"gather", "scatter_", "scatter_add_", "index_put_"},
        ),
    ],
)
def test_it_stays_on_the_vector_cores_where_the_portable_sampler_does_not(chip, slow):
    with Cores(chip) as cores:
        costly_step(TorchArrays(CPU))
    assert cores.slow == slow
    arrays = checked_arrays(CPU, 203)
    with Cores(chip) as cores:
        tokens = costly_step(arrays)
    assert cores.slow == set()
    assert tokens == costly_step(NumpyArrays())


def test_the_hash_in_32_bits_is_the_shared_one():
    keys = np.array([[0, 0], [2**32 - 1, 2**32 - 1], [2**31, 2**31 - 1], [123_456_789, 3_987_654_321]])
    arrays, tokens = NpuArrays(CPU), np.arange(262_144)[None, :]
    hashes = arrays.download(arrays.hashes(arrays.upload(keys), arrays.upload(tokens)))
    np.testing.assert_array_equal(hashes, token_hashes(keys, tokens).astype(np.float32))


def test_a_chip_with_inexact_integers_falls_back_step_by_step(fallbacks, monkeypatch):
    multiply, shift = torch.Tensor.__mul__, torch.Tensor.__rshift__

    def saturating(left, right):
        if left.dtype != torch.int32:
            return multiply(left, right)
        return multiply(left.long(), right).clamp(-(2**31), 2**31 - 1).int()

    monkeypatch.setattr(torch.Tensor, "__mul__", saturating)
    assert type(checked_arrays(CPU, 203)) is TorchArrays
    assert "the portable sampler runs instead: its integer arithmetic is not exact" in fallbacks()[-1]
    monkeypatch.setattr(torch.Tensor, "__rshift__", lambda tensor, bits: shift(tensor.int(), bits).long())
    assert type(checked_arrays(CPU, 203)) is NumpyArrays
    assert "the host samples instead: its integer arithmetic is not exact" in fallbacks()[-1]


@pytest.mark.parametrize("chip", ["A2", "310P"])
async def test_a_sampling_step_waits_for_the_host_once(npu, fusable, fallbacks):
    assert await waits_per_step(AscendBackend(), fusable[0], max_num_batched_tokens=16) == 1
    assert fallbacks() == []
