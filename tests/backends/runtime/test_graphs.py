"""The parts of graphs that need no framework."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from slotserve.backends.runtime import graphs
from slotserve.backends.runtime.synthetic import trial_batch


def test_sizes_waste_little_and_are_bounded():
    assert [graphs.decode_sizes(most) for most in (1, 5, 50)] == [[1], [1, 2, 4, 5], [1, 2, 4, 8, 16, 32, 48, 50]]
    sizes = graphs.decode_sizes(10_000)
    assert len(sizes) <= 28
    assert all(0 <= graphs.size_for(sizes, count) - count < 32 for count in range(1, 513))
    assert graphs.size_for(sizes, 513) is None


def test_padding_names_no_cache_entry_and_no_adapter():
    batch = replace(trial_batch([(3, 2), (0, 1)], 4), adapters=np.array([2, 1], np.int32))
    padded = graphs.pad_rows(batch, 4, 4)
    assert [each.tolist() for each in padded] == [[3, 4, 0, 0], [2, 2, 1, 0], [[15, 24, 8, -1]]]
    assert graphs.pad_tables(batch, 3, 3).tolist() == [[[3, 6, 0], [2, 0, 0], [0, 0, 0]]]


@pytest.mark.parametrize("blocks", [1, 3, 1000])
def test_a_trial_fits_the_cache_and_shares_entries_only_if_it_must(blocks):
    model = SimpleNamespace(
        length=4096, ops=SimpleNamespace(block_size=16), windows=[None], architecture=SimpleNamespace(vocab_size=99)
    )
    batch = graphs.graph_trial(model, [1, 16, 7] * 20, blocks)
    entries = batch.cache_entries(0, 16)
    assert entries.max() < blocks * 16
    assert (len(set(entries)) == len(entries)) == (blocks == 1000)
    assert len(set(zip(entries, batch.tokens, batch.positions, strict=True))) == len(set(entries))


@pytest.mark.parametrize("tokens", [[0], [1], [98], [0, 1, 98]])
def test_a_replay_cannot_pass_on_what_the_cache_held_before(tokens):
    trial = replace(trial_batch([(0, len(tokens))], 4), tokens=np.array(tokens, np.int32))
    embedding = np.eye(99)
    cache = embedding[trial.tokens]

    def writing(batch):
        cache[:] = embedding[batch.tokens]
        return cache

    assert graphs.replay_mismatch([trial], writing, writing, np.array) is None
    assert "is off by" in graphs.replay_mismatch([trial], lambda batch: cache, writing, np.array)


@pytest.mark.parametrize(
    ("factor", "others_pass", "said"),
    [(1, True, None), (1.1, True, "off by 10"), (np.nan, True, "nan"), (None, True, "raised"), (1, False, "another")],
)
def test_graphs_are_kept_only_if_they_match_on_every_rank(factor, others_pass, said, caplog):
    def mismatch(made):
        trials = [trial_batch([(0, 1)], 4)]
        return graphs.replay_mismatch(trials, lambda _: np.ones((1, 2)) * factor, lambda _: np.ones((1, 2)), np.array)

    kept = graphs.checked_graphs("graphs", lambda: "made", mismatch, lambda passed: passed and others_pass)
    assert kept == (None if said else "made")
    assert [said in message for message in caplog.messages] == ([True] if said else [])
