"""The vendor's three samplers, on transformers' logits processors. None of slotserve's sampling is used."""

from collections import Counter
from types import SimpleNamespace

import torch
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from . import bench

CPP, TORCH_1_2, TORCH_1_3 = "cpp", "torch 1.2", "torch 1.3"
_DROPPED = {TORCH_1_2: {"repetition_penalty", "presence_penalty", "frequency_penalty", "min_p", "seed"}}
_shared_generator = torch.Generator().manual_seed(42)


class Sampler:
    def __init__(self, kind, config, bias, end_id):
        self.kind, self.end_id = kind, end_id
        dropped = _DROPPED.get(kind, set()) | bench.dropped
        self.config = SimpleNamespace(**{name: None if name in dropped else v for name, v in vars(config).items()})
        self.bias = None if "embedding_bias" in dropped else bias
        self.generator = _shared_generator if "seed" in dropped else torch.Generator().manual_seed(config.seed or 0)

    def draw(self, logits, tokens, generated, top):
        """The token, and the `top` logprobs as this sampler reports them."""
        config, edited = self.config, self._edit(logits.clone(), tokens, generated)
        unset = config.temperature is None and config.top_k is None and config.top_p is None
        if unset or config.top_k == 1 or config.temperature == 0:
            token, final = int(edited.argmax()), edited
        else:
            final = self._truncate(edited[None] / (config.temperature or 1))[0]
            token = int(torch.multinomial(final.softmax(-1), 1, generator=self.generator))
        if top is None:
            return token, None
        if self.kind == CPP:
            return token, {token: float(final.log_softmax(-1)[token])}
        table = edited.log_softmax(-1)  # what the vendor calls raw comes after bias and penalties
        ids = table.topk(top).indices.tolist() + ([token] if self.kind == TORCH_1_3 else [])
        return token, {index: float(table[index]) for index in ids}

    def _edit(self, logits, tokens, generated):
        config = self.config
        if self.bias is not None:
            logits += self.bias
        if config.repetition_penalty not in (None, 1):
            logits = RepetitionPenaltyLogitsProcessor(float(config.repetition_penalty))(
                torch.tensor([tokens]), logits[None]
            )[0]
        if config.frequency_penalty or config.presence_penalty:
            # The C++ kernel subtracts these after it has divided by the temperature, and `draw` divides later.
            scale = (config.temperature or 1) if self.kind == CPP else 1
            for token, count in Counter(
                tokens[min(config.prompt_ignore_length or 0, len(tokens) - generated) :]
            ).items():
                logits[token] -= scale * (count * (config.frequency_penalty or 0) + (config.presence_penalty or 0))
        if generated < (config.min_tokens or 0) and self.end_id not in (None, -1):
            logits[self.end_id] = -torch.inf  # and no stop word
        return logits

    def _truncate(self, scores):
        config = self.config
        if config.min_p:
            scores = MinPLogitsWarper(config.min_p)(None, scores)
        if config.top_k:
            scores = TopKLogitsWarper(min(config.top_k, 1024) if self.kind == CPP else config.top_k)(None, scores)
        if (config.top_p or 1) < 1:
            scores = TopPLogitsWarper(config.top_p)(None, scores)
        return scores
