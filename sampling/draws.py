"""One step's rows of logits, tied to the slots whose parameters govern them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .arrays import Array, Arrays
from .noise import draw_keys
from .slots import HostSlots, SlotBuffer


@dataclass(frozen=True)
class Draws:
    """Row `i` of the logits predicts the token after the first `lengths[i]` tokens of `slots[i]`.

    Decide on the host (`host`, `slots`, `lengths`) and compute on the device (`device`, `column`, `history`):
    that way nothing waits for the device.
    """

    arrays: Arrays
    host: HostSlots
    device: SlotBuffer[Array]
    slots: NDArray[Any]
    lengths: NDArray[Any]

    def subset(self, rows: NDArray[Any]) -> "Draws":
        """The draws of some of the rows."""
        return Draws(self.arrays, self.host, self.device, self.slots[rows], self.lengths[rows])

    @cached_property
    def output_lengths(self) -> NDArray[Any]:
        return np.asarray(self.lengths - self.host.prompt_length[self.slots])

    @cached_property
    def device_slots(self) -> Array:
        return self.arrays.upload(self.slots.astype(np.int64))

    def noise_keys(self) -> NDArray[np.int64]:
        """The two keys of each row's noise, as `[rows, 2]` on the host."""
        return draw_keys(self.host.seed[self.slots], self.host.choice[self.slots], self.output_lengths)

    def column(self, field: Array) -> Array:
        """One of `device`'s scalar fields as `[rows, 1]`."""
        return field[self.device_slots][:, None]

    def table(self, field: Array, width: int) -> Array:
        """The first `width` entries of one of `device`'s wide fields."""
        return field[:, :width][self.device_slots]

    def per_row(self, values: NDArray[Any]) -> Array:
        """Host values, one for each row, as `[rows, 1]` on the device."""
        return self.arrays.upload(values[:, None])

    def history(self, *, with_prompt: bool) -> tuple[Array, Array]:
        """Each row's token ids, padded by repeating its last token, and a mask of the entries that are not padding."""
        counts = self.lengths if with_prompt else self.output_lengths
        first = self.per_row((self.lengths - counts).astype(np.int64))
        last = self.per_row(self.lengths.astype(np.int64) - 1)
        positions = first + self.arrays.arange(int(counts.max()))[None, :]  # as wide as the longest row
        real = positions <= last
        positions = self.arrays.where(real, positions, last)
        return self.arrays.take_from_rows(self.device.token_ids, self.device_slots, positions), real
