"""Counts how often a torch backend makes the host wait for the device."""

import sys

import pytest
import torch

from .engines import generate, running_engine

EVERY_RULE = {
    "temperature": 0.8,
    "seed": 1,
    "top_k": 40,
    "top_p": 0.9,
    "min_p": 0.01,
    "repetition_penalty": 1.3,
    "frequency_penalty": 0.4,
    "presence_penalty": -0.3,
    "logit_bias": {5: 2.0, 9: -4.0},
    "min_tokens": 4,
    "stop_token_ids": frozenset({3}),
    "logprobs": 4,
}
_WAITING = ("cpu", "item", "tolist", "__bool__", "__int__", "__float__", "__index__")
_SIZED_BY_VALUES = ("nonzero", "bincount", "unique", "masked_select")


def _is_masked(tensor, index, *values):
    parts = index if isinstance(index, tuple) else (index,)
    return any(getattr(part, "dtype", None) is torch.bool for part in parts)


async def waits_per_step(backend, model, **config):
    """For a prompt and three decoding steps with every rule on. A stand-in's own reads of tensors are not counted."""
    waits = []

    def watch(owner, name, waits_if=lambda *args: True):
        function = getattr(owner, name)

        def watched(*args, **kwargs):
            if sys._getframe(1).f_globals["__name__"].startswith("slotserve.") and waits_if(*args):
                waits.append(name)
            return function(*args, **kwargs)

        patch.setattr(owner, name, watched)

    async with running_engine(backend, model, **config) as engine:
        with pytest.MonkeyPatch.context() as patch:
            for name in (*_WAITING, *_SIZED_BY_VALUES):
                watch(torch.Tensor, name)
            for name in _SIZED_BY_VALUES:
                watch(torch, name)
            for name in ("__getitem__", "__setitem__"):
                watch(torch.Tensor, name, _is_masked)
            output = await generate(engine, [1, 2, 3], max_tokens=4, **EVERY_RULE)
    return len(waits) / len(output.tokens)
