"""A row of the slot buffer, in the vendor's terms."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...sampling import Grammar, HostSlots
from ...sampling.noise import draw_keys
from ...sampling.slots import NO_LOGPROBS

SEEDS = 2**63  # what both the C++ sampler's unsigned seed and torch's signed one hold
BARRED = -1e10  # the bias of a token that must not be drawn


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Named as in the vendor's `SamplingParams` and `SamplingConfig`. The defaults are greedy."""

    temperature: float = 1.0
    top_k: int = 1
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0

    @property
    def greedy(self) -> bool:
        return self.top_k == 1

    @property
    def penalised(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.frequency_penalty or self.presence_penalty)

    def with_penalties_over_temperature(self) -> "Sampling":
        """The same distribution, for a sampler that divides by the temperature before it subtracts the penalties."""
        divisor = self.temperature + 1e-6  # as in the vendor's kernel
        return replace(
            self, frequency_penalty=self.frequency_penalty / divisor, presence_penalty=self.presence_penalty / divisor
        )


@dataclass(frozen=True, kw_only=True)
class Request:
    """One of our requests, or one leg of it."""

    prompt: list[int]
    output: list[int] = field(default_factory=list)  # what earlier legs gave, or another worker
    max_tokens: int  # in all; for a leg, more to come
    min_tokens: int = 0
    sampling: Sampling = field(default_factory=Sampling)
    bias: Mapping[int, float] = field(default_factory=dict)
    allowed: NDArray[np.bool_] | None = None  # by token; the others are barred
    stop_ids: frozenset[int] = frozenset()
    ignore_eos: bool = False
    logprobs: int | None = None
    adapter: int = 0
    grammar: Grammar | None = None
    cache_salt: str | None = None

    @property
    def holds_back_stops(self) -> bool:
        return bool(self.min_tokens and self.stop_ids)

    def sampling_keywords(self) -> dict[str, Any]:
        """Every sampling value, since the vendor would fill an absent one from the model's files, or turn greedy."""
        keywords = asdict(self.sampling)
        if self.sampling.frequency_penalty or self.sampling.presence_penalty:
            keywords["prompt_ignore_length"] = len(self.prompt)  # unless told, these two count the prompt
        return keywords

    def embedding_bias(self, vocab_size: int) -> Any:
        """The bias and the barred tokens as one dense tensor, or None without either."""
        if not self.bias and self.allowed is None:
            return None
        import torch

        dense = torch.zeros(vocab_size, dtype=torch.float32)
        dense[list(self.bias)] = torch.tensor(list(self.bias.values()), dtype=torch.float32)
        if self.allowed is not None:
            dense[torch.from_numpy(~self.allowed)] = BARRED
        return dense


def read_row(
    slots: HostSlots, slot: int, vocab_size: int, grammar: Grammar | None = None, cache_salt: str | None = None
) -> Request:
    """Copy a slot's parameters out of the buffer."""
    biases = slots.bias_count.item(slot)
    logprobs = slots.logprob_count.item(slot)
    return Request(
        prompt=slots.token_ids[slot, : slots.prompt_length.item(slot)].tolist(),
        output=slots.token_ids[slot, slots.prompt_length.item(slot) : slots.length.item(slot)].tolist(),
        max_tokens=slots.max_tokens.item(slot),
        min_tokens=slots.min_tokens.item(slot),
        sampling=_sampling(slots, slot, vocab_size),
        bias=dict(zip(slots.bias_ids[slot, :biases].tolist(), slots.bias_values[slot, :biases].tolist(), strict=True)),
        stop_ids=frozenset(slots.stop_ids[slot, : slots.stop_count.item(slot)].tolist()),
        ignore_eos=slots.ignore_eos.item(slot),
        logprobs=None if logprobs == NO_LOGPROBS else logprobs,
        adapter=slots.adapter.item(slot),
        grammar=grammar,
        cache_salt=cache_salt,
    )


def _sampling(slots: HostSlots, slot: int, vocab_size: int) -> Sampling:
    penalties = {
        "repetition_penalty": slots.repetition_penalty.item(slot),
        "frequency_penalty": slots.frequency_penalty.item(slot),
        "presence_penalty": slots.presence_penalty.item(slot),
    }
    temperature = slots.temperature.item(slot)
    top_k = slots.top_k.item(slot)
    top_p = slots.top_p.item(slot)
    if temperature == 0 or top_k == 1 or top_p == 0:  # the C++ sampler rejects a top_p of 0
        return Sampling(**penalties)
    # A row without a seed holds a random one, which matters: to the C++ sampler, no seed means seed 0.
    row = slice(slot, slot + 1)
    high, low = draw_keys(slots.seed[row], slots.choice[row], np.zeros(1))[0].tolist()
    return Sampling(
        temperature=temperature,
        top_k=top_k if top_k < vocab_size else 0,
        top_p=top_p,
        min_p=slots.min_p.item(slot),
        seed=(high << 32 | low) % SEEDS,
        **penalties,
    )
