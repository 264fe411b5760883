"""A row of the slot buffer, in the vendor's terms."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from ...sampling import Grammar, HostSlots
from ...sampling.noise import draw_keys
from ...sampling.slots import NO_LOGPROBS

SEEDS = 2**63  # what both the C++ sampler's unsigned seed and torch's signed one hold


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


@dataclass(frozen=True, kw_only=True)
class Request:
    prompt: list[int]
    output: list[int] = field(default_factory=list)  # what earlier legs gave
    max_tokens: int  # more to come
    min_tokens: int = 0
    sampling: Sampling = field(default_factory=Sampling)
    bias: Mapping[int, float] = field(default_factory=dict)
    stop_ids: frozenset[int] = frozenset()
    ignore_eos: bool = False
    logprobs: int | None = None
    adapter: int = 0
    grammar: Grammar | None = None
    cache_salt: str | None = None

    def sampling_keywords(self) -> dict[str, Any]:
        """None is left unset: the vendor would fill it from the model's files, or turn greedy."""
        keywords = asdict(self.sampling)
        if self.sampling.frequency_penalty or self.sampling.presence_penalty:
            keywords["prompt_ignore_length"] = len(self.prompt)  # unless told, these two count the prompt
        return keywords

    def embedding_bias(self, vocab_size: int) -> Any:
        if not self.bias:
            return None
        import torch

        dense = torch.zeros(vocab_size, dtype=torch.float32)
        dense[list(self.bias)] = torch.tensor(list(self.bias.values()), dtype=torch.float32)
        return dense


def read_row(
    slots: HostSlots, slot: int, vocab_size: int, grammar: Grammar | None = None, cache_salt: str | None = None
) -> Request:
    """Pure, and the only source of a request's parameters. The result shares nothing with the buffer."""
    biases, logprobs = slots.bias_count.item(slot), slots.logprob_count.item(slot)
    return Request(
        prompt=slots.token_ids[slot, : slots.prompt_length.item(slot)].tolist(),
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
    temperature, top_k, top_p = slots.temperature.item(slot), slots.top_k.item(slot), slots.top_p.item(slot)
    if temperature == 0 or top_p == 0:  # the C++ sampler rejects a top_p of 0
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
