import tracemalloc

import numpy as np

from slotserve.backends.model.rope import Rope


def test_a_long_table_is_right_and_takes_little_more_than_its_own_memory():
    frequencies = np.float32(0.9) ** np.arange(16, dtype=np.float32)
    tracemalloc.start()
    try:
        table = Rope(tuple(frequencies.tolist()), magnitude=1.5).table(50_001)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    angles = np.arange(50_001, dtype=np.float32)[:, None] * frequencies
    np.testing.assert_array_equal(table, 1.5 * np.hstack([np.cos(angles), np.sin(angles)]))
    assert peak < 1.5 * table.nbytes
