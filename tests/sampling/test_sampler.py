"""Each rule against an independent statement of it: transformers' where it has one, else plain Python."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers as hf
from scipy import special, stats

from slotserve.sampling import InvalidParameterError, NumpyArrays, Sampler, SamplingParams, SlotBuffer
from slotserve.sampling.noise import draw_keys, token_hashes

VOCABULARY = 50
END = 7


class Recording(NumpyArrays):
    """Keeps what the draw was made from. It copies on upload, as a device would."""

    shares_host_memory = False

    def upload(self, array):
        return array.copy()

    def draw(self, logits, floor, keys, noisy):
        self.candidates = np.where((logits >= floor) & (logits > -1e9), logits, -np.inf)
        return super().draw(logits, floor, keys, noisy)


def sample(rows, arrays=None, processors=()):
    """`rows` holds (params, prompt, output, logits). They take scattered slots, each used once before."""
    slots = SlotBuffer.allocate(2 * len(rows), 40)
    places = np.arange(len(rows), dtype=np.int32)[::-1] * 2
    sampler = Sampler(arrays or NumpyArrays(), slots, processors)
    for slot, (params, prompt, output, _) in zip(places, rows, strict=True):
        slots.assign(slot, SamplingParams(top_k=1, logit_bias={3: 90}, stop_token_ids=frozenset({1, 2})), [9] * 40)
        slots.assign(slot, params, prompt + output, prompt_length=len(prompt), end_ids=frozenset({END}))
    sampler.sync(places, places[:0], places[:0], places[:0])
    return sampler.sample(np.array([row[3] for row in rows], np.float32), places, slots.length[places])


def stated(params, prompt, output, logits):
    scores, history = torch.tensor([logits], dtype=torch.float64), torch.tensor([prompt + output])
    if len(output) < params.min_tokens:
        scores[0, [*params.stop_token_ids, *([] if params.ignore_eos else [END])]] = -np.inf
    for token, bias in params.logit_bias.items():
        scores[0, token] += bias
    scores = hf.RepetitionPenaltyLogitsProcessor(params.repetition_penalty)(history, scores)
    for token, count in Counter(output).items():
        scores[0, token] -= count * params.frequency_penalty + params.presence_penalty
    scores = hf.TemperatureLogitsWarper(params.temperature)(history, scores)
    scores = hf.MinPLogitsWarper(params.min_p)(history, scores)
    scores = hf.TopKLogitsWarper(params.top_k if params.top_k > 0 else VOCABULARY)(history, scores)
    return hf.TopPLogitsWarper(params.top_p)(history, scores)[0].numpy()


RULES = {
    "temperature": lambda rng: rng.uniform(0.1, 3),
    "top_k": lambda rng: rng.choice([-1, 1, 2, 9, VOCABULARY, 10**12]),
    "top_p": lambda rng: rng.choice([0.0, rng.random(), rng.random()]),
    "min_p": lambda rng: rng.choice([1.0, rng.random() / 3, rng.random() / 30]),
    "repetition_penalty": lambda rng: rng.uniform(0.5, 2),
    "frequency_penalty": lambda rng: rng.uniform(-2, 2),
    "presence_penalty": lambda rng: rng.uniform(-2, 2),
    "logit_bias": lambda rng: {rng.randrange(VOCABULARY): rng.uniform(-5, 5) for _ in range(3)},
    "min_tokens": lambda rng: rng.randrange(16),
}


def random_row(rng, rules, **fixed):
    values = {name: RULES[name](rng) for name in rules}
    stops = frozenset(rng.sample(range(VOCABULARY), rng.randrange(3)))
    params = SamplingParams(
        seed=rng.getrandbits(64), stop_token_ids=stops, ignore_eos=rng.random() < 0.3, **values | fixed
    )
    prompt, output = rng.choices(range(20), k=rng.randint(1, 12)), rng.choices(range(10), k=rng.randrange(12))
    return params, prompt, output, [float(np.float32(rng.gauss(0, 2))) for _ in range(VOCABULARY)]


@pytest.mark.parametrize("rules", [*([name] for name in RULES), list(RULES)], ids="+".join)
def test_rule_matches_its_statement(rules):
    rng, arrays = random.Random(str(rules)), Recording()
    rows = [random_row(rng, [name for name in rules if rng.random() < 0.7]) for _ in range(60)]
    drawn = sample(rows, arrays)
    for row, candidates, token in zip(rows, arrays.candidates, drawn.tokens, strict=True):
        np.testing.assert_allclose(candidates, stated(*row), rtol=1e-5, atol=1e-5)
        assert np.isfinite(candidates[token])


@pytest.mark.parametrize("seed", range(10))
def test_a_rows_result_does_not_depend_on_its_neighbours(seed):
    rng = random.Random(seed)
    rows = []
    for _ in range(16):
        fixed = {
            "logprobs": rng.choice([None, 0, 3, 20]),
            "temp_scaled_logprobs": rng.random() < 0.3,
            "top_p_normalized_logprobs": rng.random() < 0.3,
            **({"temperature": 0} if rng.random() < 0.2 else {}),
        }
        rows.append(random_row(rng, rng.sample(list(RULES), 3), **fixed))
    together = sample(rows)
    for index, row in enumerate(rows):
        alone = sample([row])
        assert (alone.tokens[0], alone.logprobs.get(0)) == (together.tokens[index], together.logprobs.get(index))


@pytest.mark.parametrize("varied", ["seed", "choice", "position"])
@pytest.mark.parametrize("shape", [{}, {"temperature": 2.0, "top_p": 0.8}])
def test_draws_follow_the_distribution(varied, shape):
    count, logits = 20_000, np.random.default_rng(0).normal(0, 1.2, VOCABULARY).astype(np.float32)
    params = SamplingParams(seed=5, **shape)
    slots = SlotBuffer.allocate(count, 1)
    slots.assign(0, params, [0])
    slots.fork(0, slice(None))
    lengths = np.arange(1, count + 1) if varied == "position" else np.ones(count, int)
    if varied != "position":
        getattr(slots, varied)[:] = np.arange(count)
    tokens = Sampler(NumpyArrays(), slots).sample(np.tile(logits, (count, 1)), np.arange(count), lengths).tokens

    shares, counts = (
        special.softmax(stated(params, [0], [], logits.tolist())),
        np.bincount(tokens, minlength=VOCABULARY),
    )
    assert not counts[shares == 0].any()
    assert stats.chisquare(counts[shares > 0], shares[shares > 0] * count).pvalue > 1e-3
    neighbours = np.histogram2d(tokens[::2], tokens[1::2], bins=4)[0]
    assert stats.chi2_contingency(neighbours).pvalue > 1e-3


def test_the_noise_of_a_seed_never_changes():
    """Users keep seeds, so this hash is part of the product. Restated here in Python's own integers."""

    def splitmix(state):
        state = (state + 0x9E3779B97F4A7C15) % 2**64
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
        return state ^ state >> 31

    def mix(value):
        value = (value ^ value >> 16) * 0x21F0AAAD % 2**32
        value = (value ^ value >> 15) * 0x735A2D97 % 2**32
        return value ^ value >> 15

    high, low = divmod(splitmix(splitmix(splitmix(-7 % 2**64) ^ 2) ^ 300), 2**32)
    hashes = token_hashes(draw_keys(np.array([-7]), np.array([2]), np.array([300])), np.arange(1000)[None])
    assert hashes[0].tolist() == [mix((mix(token ^ high) + low) % 2**32) for token in range(1000)]


def test_greedy_ties_go_to_the_lowest_id():
    assert sample([(SamplingParams(temperature=0), [0], [], [0, 5, 1, 5, 0, 0, 0, 0])]).tokens == [1]


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("normalised", [False, True])
def test_logprobs_are_raw_unless_asked_otherwise(scaled, normalised):
    flags = {"temp_scaled_logprobs": scaled, "top_p_normalized_logprobs": normalised}
    row = random_row(random.Random(1), ["logit_bias"], temperature=0.5, top_p=0.7, logprobs=20, **flags)
    shaping = SamplingParams(temperature=0.5 if scaled else 1.0, top_p=0.7 if normalised else 1.0)
    expected = np.fmax(special.log_softmax(stated(shaping, *row[1:])), -9999)
    drawn = sample([row])
    assert drawn.logprobs[0].logprob == pytest.approx(expected[drawn.tokens[0]], abs=1e-5)
    assert [value for _, value in drawn.logprobs[0].top] == pytest.approx(np.sort(expected)[:-21:-1], abs=1e-5)
    assert all(value == pytest.approx(expected[token], abs=1e-5) for token, value in drawn.logprobs[0].top)


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_numbers_fail_their_own_row(temperature):
    params = SamplingParams(temperature=temperature, top_p=0.9, top_k=3, logprobs=2)
    assert sample([(params, [0], [], [np.nan] * 8), (params, [0], [], list(range(8)))]).failed.keys() == {0}


def test_a_program_can_add_a_processor():
    def only_four(logits, draws):
        logits[:, 4] += 1000

    assert sample([random_row(random.Random(0), [])], processors=[only_four]).tokens == [4]


@pytest.mark.parametrize("arrays", [NumpyArrays, Recording])
def test_a_processor_reads_on_the_device_what_the_engine_last_wrote(arrays):
    seen, slots, row = [], SlotBuffer.allocate(2, 8), np.array([1])
    sampler = Sampler(arrays(), slots, [lambda logits, draws: seen.append(draws.device.map(np.copy))])
    for slot in range(2):
        slots.assign(slot, SamplingParams(), [5])
    sampler.sync(np.arange(2), row[:0], row[:0], row[:0])
    slots.append(1, 6)
    slots.cumulative_logprob[1] = -2.5
    slots.finished[0] = True
    sampler.sync(row[:0], row, np.array([1]), np.array([6]))
    sampler.sample(np.zeros((1, VOCABULARY), np.float32), row, slots.length[row])
    np.testing.assert_equal(seen[0].columns(), slots.columns())


def test_a_reused_slot_uploads_only_the_settings_that_differ():
    arrays, slots, row = Recording(), SlotBuffer.allocate(2, 8), np.array([1])
    sampler, written = Sampler(arrays, slots), []
    arrays.assign = lambda target, index, values: (
        written.append(target) or Recording.assign(arrays, target, index, values)
    )
    for top_k in (3, 4, 0, 3):
        slots.assign(1, SamplingParams(seed=1, top_k=top_k), [top_k, 2])
        written.clear()
        sampler.sync(row, row, np.array([1]), np.array([2]))
        np.testing.assert_equal(sampler._device.columns(), slots.columns())
    assert {id(column) for column in written} == {id(sampler._device.top_k), id(sampler._device.token_ids)}


def test_steps_can_be_launched_before_the_host_has_any_of_their_tokens():
    """Each step's penalties must see the ids of the steps before it, which only the device holds."""
    params = SamplingParams(seed=3, temperature=0.1, presence_penalty=2, frequency_penalty=2, logprobs=2)
    logits, rows = np.random.default_rng(0).random((2, VOCABULARY), np.float32), np.array([1, 0])

    def start(arrays):
        slots = SlotBuffer.allocate(2, 7)
        slots.assign(0, params, [1, 2])
        slots.assign(1, params, [3])
        return slots, Sampler(arrays, slots)

    slots, sampler = start(Recording())
    before = slots.token_ids.copy()
    waits = [sampler.launch(logits.copy(), rows, slots.length[rows] + step) for step in range(6)]
    np.testing.assert_array_equal(slots.token_ids, before)
    slots.reset(0)

    slots, sampler = start(NumpyArrays())
    expected = [sampler.sample(logits.copy(), rows, slots.length[rows])]
    assert not slots.token_ids[:, 2:].any()
    for _ in range(5):
        for slot, token in zip(rows, expected[-1].tokens, strict=True):
            slots.append(slot, token)
        expected.append(sampler.sample(logits.copy(), rows, slots.length[rows]))
    with ThreadPoolExecutor(1) as thread:
        assert list(thread.map(lambda wait: wait(), waits)) == expected
    assert len({drawn.tokens[0] for drawn in expected}) == 6


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("temperature", float("nan")),
        ("top_p", 1.5),
        ("top_k", -2),
        ("min_p", 2),
        ("repetition_penalty", 0),
        ("presence_penalty", 3),
        ("max_tokens", -1),
        ("min_tokens", 17),
        ("logprobs", 21),
        ("seed", 2**64),
        ("logit_bias", {1: 101}),
    ],
)
def test_a_bad_value_names_its_field(name, value):
    with pytest.raises(InvalidParameterError, match=name) as caught:
        SamplingParams(**{name: value})
    assert caught.value.param == name


def test_settings_whose_upload_failed_are_sent_again_for_the_next_request():
    class OutOfMemoryOnce(Recording):
        failed = False

        def assign(self, array, index, values):
            if array is sampler._device.bias_ids and not self.failed:
                self.failed = True
                raise MemoryError
            super().assign(array, index, values)

    slots = SlotBuffer.allocate(1, 4)
    sampler = Sampler(OutOfMemoryOnce(), slots)
    rows = np.zeros(1, np.int32)
    slots.assign(0, SamplingParams(temperature=0, logit_bias={9: 50.0}), [1])
    with pytest.raises(MemoryError):
        sampler.sync(rows, rows, rows, rows + 1)
    sampler.sync(rows, rows, rows, rows + 1)  # the client tries again, and gets the same slot
    assert sampler.sample(np.zeros((1, VOCABULARY), np.float32), rows, rows + 1).tokens == [9]
