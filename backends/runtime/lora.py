"""LoRA, with different adapters in one batch.

All adapters of a matrix are stacked into one low-rank pair, and a mask keeps for each token the ranks of its own. The
others add exact zeros, so no request's result depends on what else is loaded.
"""

import copy
import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..batch import Batch
from ..checkpoint.adapters import LowRank, read_adapter
from ..model import Decoder, Function, Step, Tensor
from ..model.decoder import Mlp
from ..model.loader import rope_order
from .runner import Pass, Runner


class AdaptedPass:
    """A batch that uses no adapter runs the plain model, and pays nothing."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._updates: dict[int, dict[str, LowRank]] = {}
        self._adapted: Pass | None = None

    def __call__(self, batch: Batch) -> Any:
        if not (self._adapted and batch.adapters.any()):
            return self._runner.forward(batch)
        # Numbers only ever rise, so the masks go by place. One that is gone belongs to a request that has just ended.
        places = {number: place for place, number in enumerate(self._updates, 1)}
        adapters = np.array([places.get(number, 0) for number in batch.adapters.tolist()], np.int32)
        return self._adapted(replace(batch, adapters=adapters))

    def load(self, adapters: Mapping[int, Path]) -> None:
        """Make these the loaded adapters, by number. If one cannot be read, nothing changes."""
        try:
            self._load(adapters)
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # they hold what was read, and an error can linger in a cycle
            raise

    def _load(self, adapters: Mapping[int, Path]) -> None:
        decoder = self._runner.decoder
        largest = float(np.finfo(np.float16).max if decoder.ops.precision == "float16" else 1e18)
        shapes = (
            {name: (len(rows), site.inputs) for site in _sites(decoder) for name, rows in site.modules.items()}
            if adapters
            else {}
        )
        updates = {
            number: self._updates.get(number) or read_adapter(folder, shapes, largest)
            for number, folder in adapters.items()
        }
        self._adapted = self._runner.pass_of(_AdaptedDecoder(decoder, list(updates.values()))) if updates else None
        self._updates = updates


class _Site(NamedTuple):
    """One of the model's linear functions. Fused ones stand for several of the checkpoint's matrices."""

    owner: object
    attribute: str
    inputs: int
    modules: dict[str, range]  # the outputs of each
    order: Any = slice(None)  # how the model has rearranged those


def _sites(decoder: Decoder) -> Iterator[_Site]:
    model = decoder.architecture
    hidden, inner = model.hidden_size, model.intermediate_size
    for index, (layer, shape) in enumerate(zip(decoder.layers, model.layers, strict=True)):
        widths, attention, mlp = layer.attention.widths, f"layers.{index}.self_attn", f"layers.{index}.mlp"
        qkv = _fused(attention, "qkv_proj", dict(zip(("q_proj", "k_proj", "v_proj"), widths, strict=True)))
        yield _Site(layer.attention, "qkv", hidden, qkv, rope_order(model, shape.rope))
        yield _Site(layer.attention, "output", widths[0], {f"{attention}.o_proj": range(hidden)})
        if isinstance(layer.mlp, Mlp):
            yield _Site(
                layer.mlp, "gate_up", hidden, _fused(mlp, "gate_up_proj", {"gate_proj": inner, "up_proj": inner})
            )
            yield _Site(layer.mlp, "down", inner, {f"{mlp}.down_proj": range(hidden)})


def _fused(prefix: str, whole: str, widths: Mapping[str, int]) -> dict[str, range]:
    ends = np.cumsum(list(widths.values())).tolist()
    parts = {f"{prefix}.{name}": range(end - widths[name], end) for name, end in zip(widths, ends, strict=True)}
    return {**parts, f"{prefix}.{whole}": range(ends[-1])}


@dataclass
class _Current:
    step: Step = None


class _AdaptedDecoder(Decoder):
    """Shares the base decoder's weights and cache.

    Its layers must not refer back to it: in a cycle, the adapters' memory would wait for a full garbage collection.
    """

    def __init__(self, base: Decoder, adapters: Sequence[Mapping[str, LowRank]]) -> None:
        vars(self).update(vars(base))
        self._current = _Current()
        self.layers = [copy.copy(layer) for layer in base.layers]
        for layer in self.layers:
            layer.attention, layer.mlp = copy.copy(layer.attention), copy.copy(layer.mlp)
        for site in _sites(self):
            found = [
                (place, rows, adapter[name])
                for place, adapter in enumerate(adapters, 1)
                for name, rows in site.modules.items()
                if name in adapter
            ]
            if found:
                setattr(site.owner, site.attribute, self._adapted(site, found, len(adapters)))

    def forward(self, step: Step) -> Tensor:
        self._current.step = step
        return super().forward(step)

    def _adapted(self, site: _Site, found: list[tuple[int, range, LowRank]], adapter_count: int) -> Function:
        ops = self.ops
        current = self._current
        plain = getattr(site.owner, site.attribute)
        owners = np.concatenate([np.full(len(update.down), place) for place, _, update in found])
        ups = [
            np.zeros((max(rows.stop for rows in site.modules.values()), len(one.down)), np.float32) for *_, one in found
        ]
        for padded, (_, rows, update) in zip(ups, found, strict=True):
            padded[rows.start : rows.stop] = update.up
        down = ops.exact_linear(np.concatenate([update.down for *_, update in found]))
        up = ops.exact_linear(np.concatenate(ups, axis=1)[site.order])
        mask = ops.lookup((np.arange(adapter_count + 1)[:, None] == owners).astype(np.float32), "adapters")
        return lambda tensor: ops.add(plain(tensor), up(ops.multiply(down(tensor), mask(current.step))))
