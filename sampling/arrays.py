"""The array primitives that the sampler is written against, so that it runs where the logits are."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .noise import HASH_TO_UNIT, token_hashes

Array = Any  # a framework's own tensor type, used through Python's operators and indexing

MASKED = -1e30  # finite, because some devices do not propagate infinities
NUCLEUS_DEPTH = 32.0  # the nucleus ends within this many nats of the best token
NUCLEUS_HALVINGS = 24
WORD_BITS = (np.uint32(1) << np.arange(32, dtype=np.uint32)).view(np.int32)


class Arrays(ABC):
    """One framework's array operations.

    Floats are float32. Reductions and indices run along the last axis of `[rows, columns]` arrays.
    """

    shares_host_memory = False

    @abstractmethod
    def upload(self, array: NDArray[Any]) -> Array:
        """Copy to the device, keeping the dtype."""

    @abstractmethod
    def download(self, array: Array) -> NDArray[Any]: ...

    @abstractmethod
    def arange(self, count: int) -> Array:
        """0 to count - 1, as int64."""

    @abstractmethod
    def to_float(self, array: Array) -> Array: ...

    @abstractmethod
    def to_int32(self, array: Array) -> Array: ...

    @abstractmethod
    def to_int64(self, array: Array) -> Array: ...

    @abstractmethod
    def concat(self, arrays: Sequence[Array]) -> Array: ...

    @abstractmethod
    def where(self, condition: Array, chosen: Array, otherwise: Array | float) -> Array: ...

    @abstractmethod
    def exp(self, array: Array) -> Array: ...

    @abstractmethod
    def log(self, array: Array) -> Array: ...

    @abstractmethod
    def log1p(self, array: Array) -> Array: ...

    @abstractmethod
    def row_max(self, array: Array) -> Array:
        """Each row's largest value, as `[rows, 1]`."""

    @abstractmethod
    def row_sum(self, array: Array) -> Array:
        """Each row's sum, as `[rows, 1]`."""

    @abstractmethod
    def argmax(self, array: Array) -> Array:
        """The index of each row's largest value, as `[rows, 1]`. Ties go to the lowest index."""

    @abstractmethod
    def top(self, array: Array, count: int) -> tuple[Array, Array]:
        """The `count` largest values of each row, largest first, and their indices."""

    @abstractmethod
    def take(self, array: Array, index: Array) -> Array:
        """`array[row, index[row, i]]`. Indices are int32 or int64, here and below."""

    @abstractmethod
    def put(self, array: Array, index: Array, values: Array) -> None:
        """Assign in place. A repeated index always comes with the same value."""

    @abstractmethod
    def add_at(self, array: Array, index: Array, values: Array) -> None:
        """Add in place, once for each time an index occurs."""

    def start_download(self, array: Array) -> Callable[[], NDArray[Any]]:
        """Begin a copy to the host, and return a function that waits for it on any thread. This one copies at once."""
        copy = self.download(array)
        return lambda: copy

    def assign(self, array: Array, index: tuple[Array, ...], values: Array) -> None:
        """`array[index] = values`, for an array of any dtype."""
        array[index] = values

    def take_from_rows(self, array: Array, rows: Array, index: Array) -> Array:
        """`array[rows[row], index[row, i]]`."""
        return array[rows[:, None], index]

    def divide(self, array: Array, divisor: Array) -> None:
        """Divide in place."""
        array /= divisor

    # The rest is built from the above. A backend may replace it with something faster that gives equal results.

    def mask(self, logits: Array, rows: NDArray[Any], bits: NDArray[np.int32]) -> None:
        """In `logits[rows[i]]`, set to `MASKED` each token whose bit in `bits[i]` is 0. Both are on the host."""
        index = self.upload(rows.astype(np.int64))
        allowed = self.unpack_bits(self.upload(bits), logits.shape[1])
        self.assign(logits, (index,), self.where(allowed, logits[index], MASKED))

    def unpack_bits(self, words: Array, count: int) -> Array:
        """The first `count` bits of each row of int32 words, lowest first, as booleans."""
        bits = words[:, :, None] & self.upload(WORD_BITS)
        return (bits != 0).reshape((words.shape[0], -1))[:, :count]

    def log_softmax(self, logits: Array) -> Array:
        shifted = logits - self.row_max(logits)
        return shifted - self.log(self.row_sum(self.exp(shifted)))

    def kth_largest(self, array: Array, counts: NDArray[np.int64]) -> Array:
        """Each row's k-th largest value, as `[rows, 1]`. `counts` holds k, on the host. A k of 0 may give anything."""
        best, _ = self.top(array, int(counts.max()))
        return self.take(best, self.upload(np.maximum(counts - 1, 0)[:, None]))

    def nucleus_floor(self, logits: Array, top_p: Array, floor: Array) -> Array:
        """The highest cut that keeps `top_p` of the probability found at or above `floor`.

        Bisection needs neither a sort nor a round trip to the host.
        """
        best = self.row_max(logits)
        weights = self.where(logits >= floor, self.exp(logits - best), 0.0)
        wanted = top_p * self.row_sum(weights)
        # The cut is `best + depth`. It starts at its lowest, and rises by each halved step that still keeps enough.
        depth = top_p * 0.0 - NUCLEUS_DEPTH
        for halving in range(1, NUCLEUS_HALVINGS + 1):
            trial = depth + NUCLEUS_DEPTH / 2**halving
            kept = self.row_sum(self.where(logits >= best + trial, weights, 0.0))
            depth = self.where(kept >= wanted, trial, depth)
        return best + depth

    def draw(self, logits: Array, floor: Array, keys: Array, noisy: Array) -> Array:
        """Gumbel-max over the tokens at or above `floor`. Rows that are not `noisy` take their best token."""
        noise = self.where(noisy, self.gumbel(keys, logits.shape[1]), 0.0)
        return self.argmax(self.where(logits >= floor, logits + noise, MASKED))

    def gumbel(self, keys: Array, vocab_size: int) -> Array:
        """Gumbel noise for each row and token: -log(-log(1 - u)), where u is the token's hash scaled into (0, 1)."""
        hashes = self.hashes(keys, self.arange(vocab_size)[None, :])
        # Small hashes win. log1p keeps their resolution, which very unlikely tokens depend on.
        return -self.log(-self.log1p((self.to_float(hashes) + 0.5) * -HASH_TO_UNIT))

    def hashes(self, keys: Array, tokens: Array) -> Array:
        """`token_hashes`, as integers or rounded to float32."""
        return token_hashes(keys, tokens)


class NumpyArrays(Arrays):
    shares_host_memory = True

    def upload(self, array: NDArray[Any]) -> Array:
        return array

    def download(self, array: Array) -> NDArray[Any]:
        return np.asarray(array)

    def arange(self, count: int) -> Array:
        return np.arange(count, dtype=np.int64)

    def to_float(self, array: Array) -> Array:
        return array.astype(np.float32)

    def to_int32(self, array: Array) -> Array:
        return array.astype(np.int32)

    def to_int64(self, array: Array) -> Array:
        return array.astype(np.int64)

    def concat(self, arrays: Sequence[Array]) -> Array:
        return np.concatenate(arrays, axis=1)

    def where(self, condition: Array, chosen: Array, otherwise: Array | float) -> Array:
        return np.where(condition, chosen, np.asarray(otherwise, chosen.dtype))

    def exp(self, array: Array) -> Array:
        return np.exp(array)

    def log(self, array: Array) -> Array:
        return np.log(array)

    def log1p(self, array: Array) -> Array:
        return np.log1p(array)

    def row_max(self, array: Array) -> Array:
        return array.max(axis=1, keepdims=True)

    def row_sum(self, array: Array) -> Array:
        return array.sum(axis=1, keepdims=True)

    def argmax(self, array: Array) -> Array:
        return array.argmax(axis=1, keepdims=True)

    def top(self, array: Array, count: int) -> tuple[Array, Array]:
        # Ties go to the lowest index, so a row's answer does not depend on how many its neighbours ask for.
        index = np.zeros((len(array), count), np.int64)
        for row, values in enumerate(array):
            least = np.partition(values, -count)[-count]
            candidates = np.flatnonzero(~(values < least))
            index[row] = candidates[np.argsort(-values[candidates], kind="stable")[:count]]
        return self.take(array, index), index

    def kth_largest(self, array: Array, counts: NDArray[np.int64]) -> Array:
        values = [np.partition(row, -count)[-count] if count else 0 for row, count in zip(array, counts, strict=True)]
        return np.array(values, np.float32)[:, None]

    def unpack_bits(self, words: Array, count: int) -> Array:
        return np.unpackbits(words.view(np.uint8), axis=1, count=count, bitorder="little").view(bool)

    def take(self, array: Array, index: Array) -> Array:
        return array[_row_numbers(index), index]

    def put(self, array: Array, index: Array, values: Array) -> None:
        array[_row_numbers(index), index] = values

    def add_at(self, array: Array, index: Array, values: Array) -> None:
        np.add.at(array, (_row_numbers(index), index), values)


def _row_numbers(index: Array) -> NDArray[np.int64]:
    return np.arange(len(index), dtype=np.int64)[:, None]
