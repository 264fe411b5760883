"""The sampler's primitives on Paddle, held to NumPy's."""

import numpy as np
import pytest

from slotserve.backends.paddle import PaddleBackend
from slotserve.backends.paddle.arrays import PaddleArrays
from slotserve.sampling import NumpyArrays, Sampler, SamplingParams, SlotBuffer
from slotserve.sampling.noise import draw_keys
from tests.support.engines import generate, running_engine

RNG = np.random.default_rng(0)
LOGITS = RNG.standard_normal((4, 1001), np.float32) * 30  # deep enough to pass a log-softmax that clips
INDEX = np.array([[5, 5, 9], [0, 1000, 0], [7, 8, 9], [3, 3, 3]], np.int32)
COLUMN = np.array([[0.1], [0.5], [0.9], [0.99]], np.float32)
KEYS = draw_keys(np.array([0, -1, 2**62, 7]), np.arange(4), np.arange(4))
AWKWARD = np.array([[1, 3, 3], [np.nan, 1, 2], [0, np.nan, np.nan], [-np.inf] * 3], np.float32)

CASES = {
    "row_max": (LOGITS,),
    "row_sum": (np.abs(LOGITS),),
    "argmax": (AWKWARD,),
    "top": (LOGITS, 7),
    "take": (LOGITS, INDEX),
    "put": (LOGITS, INDEX, INDEX.astype(np.float32)),
    "add_at": (LOGITS, INDEX, INDEX.astype(np.float32)),
    "divide": (LOGITS, COLUMN),
    "where": (COLUMN > 0.3, LOGITS, -1e30),
    "log1p": (COLUMN * np.float32(-1e-9),),
    "log_softmax": (LOGITS,),
    "nucleus_floor": (LOGITS / 10, COLUMN, COLUMN - 5),
    "gumbel": (KEYS, 200_000),
    "draw": (LOGITS / 30, COLUMN, KEYS, COLUMN > 0.3),
}


@pytest.mark.parametrize("name", CASES)
def test_primitive(name):
    def run(arrays):
        arguments = [arrays.upload(each.copy()) if isinstance(each, np.ndarray) else each for each in CASES[name]]
        result = getattr(arrays, name)(*arguments)
        results = result if isinstance(result, tuple) else [arguments[0] if result is None else result]
        return [arrays.download(each) for each in results]

    for ours, theirs in zip(run(PaddleArrays()), run(NumpyArrays()), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=0 if name == "log1p" else 1e-5)


def test_the_whole_sampler_agrees_in_one_transfer():
    rows = [
        SamplingParams(temperature=0, repetition_penalty=2, logit_bias={3: 4.0}, logprobs=0),
        SamplingParams(seed=1, top_k=20, frequency_penalty=1, presence_penalty=1, min_tokens=9, stop_token_ids={2}),
        SamplingParams(seed=2, temperature=0.6, top_p=0.7, logprobs=3, top_p_normalized_logprobs=True),
        SamplingParams(seed=3, temperature=2, min_p=0.1, logprobs=2, temp_scaled_logprobs=True),
    ]

    class Counting(PaddleArrays):
        transfers = 0

        def download(self, array):
            self.transfers += 1
            return super().download(array)

    def run(arrays):
        slots, order = SlotBuffer.allocate(4, 16), np.array([2, 0, 3, 1])
        sampler, logits = Sampler(arrays, slots), LOGITS / 10
        logits[3, :] = np.nan
        for slot, params in enumerate(rows):
            slots.assign(slot, params, [*np.argsort(-LOGITS[1])[:5], 9], prompt_length=2)
        sampler.sync(order, order, np.full(4, 5), np.full(4, 9, np.int32))
        return sampler.sample(arrays.upload(logits), order, np.full(4, 6))

    ours, theirs = run(counting := Counting()), run(NumpyArrays())
    assert (ours.tokens[:3], set(ours.failed), counting.transfers) == (theirs.tokens[:3], {3}, 1)
    for row, expected in theirs.logprobs.items():
        assert ours.logprobs[row].logprob == pytest.approx(expected.logprob, abs=1e-5)
        assert dict(ours.logprobs[row].top) == pytest.approx(dict(expected.top), abs=1e-5)


def test_whole_rows_are_masked_in_place():
    arrays, rows, allowed = PaddleArrays(), np.array([3, 1]), LOGITS[:2] > 0
    logits, expected = arrays.upload(LOGITS), LOGITS.copy()
    arrays.mask(logits, rows, np.packbits(np.pad(allowed, [(0, 0), (0, 23)]), axis=1, bitorder="little").view(np.int32))
    expected[rows] = np.where(allowed, LOGITS[rows], -1e30)
    np.testing.assert_array_equal(arrays.download(logits), expected)


async def test_arrays_that_fail_their_check_give_way_to_numpys(tiny_llama, monkeypatch, caplog):
    async def reply():
        async with running_engine(PaddleBackend(), tiny_llama, threads=1) as engine:
            return (await generate(engine, [1, 2, 3], seed=5, top_p=0.9, frequency_penalty=2, max_tokens=6)).tokens

    expected = await reply()
    assert "its check" not in caplog.text
    monkeypatch.setattr(PaddleArrays, "add_at", lambda *arguments: None)
    assert await reply() == expected
    assert "NumPy samples instead: it drew other tokens" in caplog.text
