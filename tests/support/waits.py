"""Counts how often a torch backend makes the host wait for the device."""

import sys

import pytest
import torch
from torch.overrides import TorchFunctionMode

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


def _is_ours(frame):
    return frame.f_globals["__name__"].startswith("slotserve.")


class _MaskedIndexing(TorchFunctionMode):
    """Not a patch of `__getitem__`. That makes tensors sequences for good, and `torch.tensor([scalar])` then fails."""

    def __init__(self, waits):
        super().__init__()
        self._waits = waits

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("__getitem__", "__setitem__") and _is_ours(sys._getframe(1)):
            parts = args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(getattr(part, "dtype", None) is torch.bool for part in parts):
                self._waits.append(function.__name__)
        return function(*args, **kwargs or {})


async def waits_per_step(backend, model, **config):
    """For a prompt and three decoding steps with every rule on. A stand-in's own reads of tensors are not counted."""
    waits = []

    def watch(owner, name):
        function = getattr(owner, name)

        def watched(*args, **kwargs):
            if _is_ours(sys._getframe(1)):
                waits.append(name)
            return function(*args, **kwargs)

        patch.setattr(owner, name, watched)

    async with running_engine(backend, model, **config) as engine:
        with pytest.MonkeyPatch.context() as patch:
            for name in (*_WAITING, *_SIZED_BY_VALUES):
                watch(torch.Tensor, name)
            for name in _SIZED_BY_VALUES:
                watch(torch, name)
            mode = await backend._worker.run(_MaskedIndexing(waits).__enter__)  # a mode holds on one thread
            try:
                output = await generate(engine, [1, 2, 3], max_tokens=4, **EVERY_RULE)
            finally:
                await backend._worker.run(lambda: mode.__exit__(None, None, None))
    return len(waits) / len(output.tokens)
