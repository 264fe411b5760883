"""LoRA, with different adapters in one batch.

All adapters of a matrix are stacked into one low-rank pair, and a mask keeps for each token the ranks of its own. The
others add exact zeros, so no request's result depends on what else is loaded.
"""

import traceback
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..batch import Batch
from ..checkpoint.adapters import LowRank, read_adapter
from ..model import Linear, Ops, Step, Tensor, Updates
from .images import Vision
from .runner import ImagePass, Pass, Runner

Adapter = Mapping[str, LowRank]  # by module


class AdaptedPass:
    """A model's pass with its loaded adapters. A batch that uses none runs the plain model, and pays nothing."""

    def __init__(self, runner: Runner, vision: Vision | None = None) -> None:
        self._runner = runner
        self._vision = vision
        self._adapters: dict[int, Adapter] = {}
        self._plain = self._passes(runner.forward, {})
        self._adapted: tuple[Pass, ImagePass | None] | None = None

    def __call__(self, batch: Batch) -> Any:
        text_pass, image_pass = self._plain
        if self._adapted and batch.adapters.any():
            text_pass, image_pass = self._adapted
            # Adapters' numbers only ever rise, so the masks are indexed by place among the loaded ones instead. A
            # number that is no longer loaded belongs to a request that has just ended.
            places = {number: place for place, number in enumerate(self._adapters, 1)}
            adapters = np.array([places.get(number, 0) for number in batch.adapters.tolist()], np.int32)
            batch = replace(batch, adapters=adapters)
        batch, rows = self._vision.apply(batch) if self._vision and batch.images else (batch, None)
        return image_pass(batch, rows) if image_pass and rows else text_pass(batch)

    def load(self, adapters: Mapping[int, Path]) -> None:
        """Make these the loaded adapters, by number. If one cannot be read, nothing changes."""
        try:
            self._load(adapters)
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # they hold what was read, and an error can linger in a cycle
            raise

    def _load(self, folders: Mapping[int, Path]) -> None:
        model = self._runner.model
        largest = float(np.finfo(np.float16).max if model.ops.precision == "float16" else 1e18)
        shapes = {name: (len(rows), linear.inputs) for linear in model.linears for name, rows in linear.modules.items()}
        adapters = {
            number: self._adapters.get(number) or read_adapter(folder, shapes, largest)
            for number, folder in folders.items()
        }
        updates = {
            linear: _StackedUpdate(model.ops, linear, list(adapters.values()))
            for linear in model.linears
            if any(name in adapter for name in linear.modules for adapter in adapters.values())
        }
        self._adapted = self._passes(self._runner.pass_of(updates), updates) if updates else None
        self._adapters = adapters

    def _passes(self, text_pass: Pass, updates: Updates) -> tuple[Pass, ImagePass | None]:
        return text_pass, self._runner.image_pass_of(updates) if self._vision else None


class _StackedUpdate:
    """What all the adapters add to one linear."""

    def __init__(self, ops: Ops, linear: Linear, adapters: Sequence[Adapter]) -> None:
        downs, ups = [], []
        owners: list[int] = []  # for each rank of the stack, the place of its adapter
        for place, adapter in enumerate(adapters, 1):
            for name, rows in linear.modules.items():
                if pair := adapter.get(name):
                    downs.append(pair.down)
                    ups.append(np.pad(pair.up, ((rows.start, linear.outputs - rows.stop), (0, 0))))
                    owners += [place] * len(pair.down)
        self._ops = ops
        self._down = ops.exact_linear(np.concatenate(downs))
        self._up = ops.exact_linear(np.concatenate(ups, axis=1)[linear.order])
        self._mask = ops.lookup((np.arange(len(adapters) + 1)[:, None] == owners).astype(np.float32), "adapters")

    def __call__(self, inputs: Tensor, outputs: Tensor, step: Step) -> Tensor:
        return self._ops.add(outputs, self._up(self._ops.multiply(self._down(inputs), self._mask(step))))
