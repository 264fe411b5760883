"""The slot buffer: a struct of arrays with one row per running sequence."""

import math
import mmap
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .params import GREEDY_BELOW, MAX_LOGIT_BIASES, MAX_STOP_IDS, SamplingParams

A = TypeVar("A")
B = TypeVar("B")

MAX_END_IDS = 64
NO_LOGPROBS = -1
_CONTEXT = -1  # stands for a width of one entry per token of context


def _column(dtype: DTypeLike, default: float = 0, width: int | None = None) -> Any:
    return field(metadata={"dtype": dtype, "default": default, "width": width})


@dataclass(frozen=True, slots=True)
class SlotBuffer(Generic[A]):
    """Each attribute is an array indexed by slot. Rows never move."""

    temperature: A = _column(np.float32, 1)  # 0 is greedy
    top_k: A = _column(np.int32)  # 0 keeps every token
    top_p: A = _column(np.float32, 1)
    min_p: A = _column(np.float32)
    repetition_penalty: A = _column(np.float32, 1)
    frequency_penalty: A = _column(np.float32)
    presence_penalty: A = _column(np.float32)
    min_tokens: A = _column(np.int32)
    max_tokens: A = _column(np.int32)
    ignore_eos: A = _column(np.bool_)
    stop_count: A = _column(np.int32)
    stop_ids: A = _column(np.int32, width=MAX_STOP_IDS + MAX_END_IDS)  # the request's and the model's
    bias_count: A = _column(np.int32)
    bias_ids: A = _column(np.int32, width=MAX_LOGIT_BIASES)
    bias_values: A = _column(np.float32, width=MAX_LOGIT_BIASES)
    seed: A = _column(np.int64)
    seeded: A = _column(np.bool_)  # False where the seed was drawn for the request
    choice: A = _column(np.int32)
    logprob_count: A = _column(np.int32, NO_LOGPROBS)
    temp_scaled_logprobs: A = _column(np.bool_)
    top_p_normalized_logprobs: A = _column(np.bool_)
    token_ids: A = _column(np.int32, width=_CONTEXT)  # the prompt, then the output
    prompt_length: A = _column(np.int32)
    length: A = _column(np.int32)
    cumulative_logprob: A = _column(np.float32)  # summed where logprobs are asked for
    finished: A = _column(np.bool_, True)
    preempted: A = _column(np.bool_)  # the row resumes a sequence that lost its cache
    adapter: A = _column(np.int32)  # 0 is the base model

    @staticmethod
    def allocate(slots: int, max_length: int) -> "HostSlots":
        """A buffer on the host, with every row free."""
        arrays = []
        for column in fields(SlotBuffer):
            width = column.metadata["width"]
            shape = (slots,) if width is None else (slots, max_length if width == _CONTEXT else width)
            array = (_untouched_zeros if width == _CONTEXT else np.zeros)(shape, column.metadata["dtype"])
            if column.metadata["default"]:  # zeroed pages stay untouched
                array[:] = column.metadata["default"]
            arrays.append(array)
        return SlotBuffer(*arrays)

    def columns(self) -> list[A]:
        return [getattr(self, column.name) for column in fields(self)]

    def map(self, convert: Callable[[A], B]) -> "SlotBuffer[B]":
        return SlotBuffer(*map(convert, self.columns()))

    def reset(self: "HostSlots", slot: int) -> None:
        """Free a row, and give its fields their defaults."""
        self.token_ids[slot, : self.length.item(slot)] = 0  # not the whole context, whose pages may be untouched
        for column in fields(self):
            if column.metadata["width"] != _CONTEXT:
                getattr(self, column.name)[slot] = column.metadata["default"]

    def fork(self: "HostSlots", source: int, target: int) -> None:
        """Copy one row over another."""
        for array in self.columns():
            array[target] = array[source]

    def assign(
        self: "HostSlots",
        slot: int,
        params: SamplingParams,
        tokens: Sequence[int],
        *,
        prompt_length: int | None = None,
        end_ids: frozenset[int] = frozenset(),
        choice: int = 0,
        drawn_seed: int | None = None,
    ) -> None:
        """Start a row. `tokens` may run past the prompt, for a sequence that resumes.

        Where `params` has no seed the row takes `drawn_seed`, or else a new random one.
        """
        self.reset(slot)
        self.finished[slot] = False
        self.temperature[slot] = params.temperature if params.temperature >= GREEDY_BELOW else 0
        self.top_k[slot] = min(max(params.top_k, 0), np.iinfo(np.int32).max)
        self.top_p[slot] = params.top_p
        self.min_p[slot] = params.min_p
        self.repetition_penalty[slot] = params.repetition_penalty
        self.frequency_penalty[slot] = params.frequency_penalty
        self.presence_penalty[slot] = params.presence_penalty
        self.min_tokens[slot] = params.min_tokens
        self.max_tokens[slot] = params.max_tokens
        self.ignore_eos[slot] = params.ignore_eos
        self.stop_count[slot] = _fill(self.stop_ids[slot], sorted(params.stop_ids(end_ids)))
        self.bias_count[slot] = _fill(self.bias_ids[slot], list(params.logit_bias))
        _fill(self.bias_values[slot], list(params.logit_bias.values()))
        seed = drawn_seed if params.seed is None else params.seed
        if seed is None:
            seed = secrets.randbits(64)
        self.seed[slot] = (seed + 2**63) % 2**64 - 2**63  # the same 64 bits, signed
        self.seeded[slot] = params.seed is not None
        self.choice[slot] = choice
        self.logprob_count[slot] = NO_LOGPROBS if params.logprobs is None else params.logprobs
        self.temp_scaled_logprobs[slot] = params.temp_scaled_logprobs
        self.top_p_normalized_logprobs[slot] = params.top_p_normalized_logprobs
        self.length[slot] = _fill(self.token_ids[slot], tokens)
        self.prompt_length[slot] = len(tokens) if prompt_length is None else prompt_length

    def append(self: "HostSlots", slot: int, token: int) -> None:
        length = self.length.item(slot)
        self.token_ids[slot, length] = token
        self.length[slot] = length + 1


HostSlots = SlotBuffer[NDArray[Any]]


def _untouched_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Zeros that take memory a small page at a time, as they are written. `np.zeros` would ask for huge pages."""
    count = math.prod(shape)
    pages = mmap.mmap(-1, max(count * np.dtype(dtype).itemsize, 1), access=mmap.ACCESS_COPY)
    return np.frombuffer(pages, dtype, count).reshape(shape)


def _fill(row: NDArray[Any], values: Sequence[float]) -> int:
    """Write `values` at the start of `row`, and return how many they are."""
    row[: len(values)] = values
    return len(values)
